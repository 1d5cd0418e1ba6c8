// The built-in variables and barriers that threads.cpp implements for a kernel.
#pragma once

struct Index {
    unsigned x, y;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void cluster_arrive();
void cluster_wait();
double shuffle_xor(double value, int distance);
char *get_block_shared_memory(int block);  // `block` is a rank in the cluster, or -1 for this block
}
