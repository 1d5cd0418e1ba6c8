// Runs a grid on one CPU thread: the clusters sequentially, and a cluster's threads as fibers.
//
// A fiber runs until it must wait, so warps get as far apart as the barriers allow, and every second
// launch runs in reverse. A missing barrier then reads shared memory that is still poisoned.
#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <csetjmp>
#include <cstring>
#include <memory>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t STACK = 256 << 10;
constexpr unsigned WARP = 32;

struct Barrier {
    unsigned arrived = 0, round = 0;

    unsigned arrive(unsigned expected) {
        unsigned arrival_round = round;
        if (++arrived == expected) arrived = 0, round++;
        return arrival_round;
    }
};

struct Warp {
    Barrier barrier;
    double values[2][WARP];
};

struct Block {
    Barrier barrier;
    std::vector<Warp> warps;
    std::vector<char> shared;
};

// Where a thread resumes. Jumps are far cheaper than swapcontext, but ASan cannot follow them.
struct Continuation {
    ucontext_t context;
    jmp_buf jump;
    bool has_jump = false;

    void switch_to(Continuation &other) {
#ifdef __SANITIZE_ADDRESS__
        swapcontext(&context, &other.context);
#else
        has_jump = true;
        if (_setjmp(jump)) return;
        if (other.has_jump) _longjmp(other.jump, 1);
        setcontext(&other.context);
#endif
    }
};

struct Fiber {
    Continuation continuation;
    unsigned block, thread, cluster_round, awaited_round;
    Barrier *awaited;
    bool done;
};

std::vector<std::unique_ptr<Fiber>> fibers;  // kept between launches
std::vector<Block> blocks;
Barrier cluster_barrier;
Continuation scheduler;
Fiber *current;
void (*kernel)(void **);
void **parameters;

unsigned get_block_size() { return blockDim.x * blockDim.y; }

void wait_for_barrier(Barrier &barrier, unsigned round) {
    current->awaited = &barrier, current->awaited_round = round;
    if (barrier.round == round) current->continuation.switch_to(scheduler);
}

void run_fiber() {
    for (;;) {
        kernel(parameters);
        current->done = true;
        current->continuation.switch_to(scheduler);
    }
}

void add_fiber() {
    ucontext_t &context = fibers.emplace_back(new Fiber)->continuation.context;
    getcontext(&context);
    context.uc_stack.ss_sp = mmap(0, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    context.uc_stack.ss_size = STACK;
    makecontext(&context, run_fiber, 0);
}

// Resumes the fibers of one warp that are runnable. Returns false if there were none.
bool resume_warp(unsigned warp, unsigned first_block, bool reversed, unsigned &remaining) {
    bool resumed = false;
    for (unsigned lane = 0; lane < WARP; lane++) {
        current = fibers[warp * WARP + (reversed ? WARP - 1 - lane : lane)].get();
        if (current->done || (current->awaited && current->awaited->round == current->awaited_round)) continue;
        threadIdx = {current->thread % blockDim.x, current->thread / blockDim.x};
        blockIdx = {first_block + current->block, 0};
        scheduler.switch_to(current->continuation);
        remaining -= current->done;
        resumed = true;
    }
    return resumed;
}

bool run_cluster(unsigned first_block, unsigned size, unsigned shared_bytes, bool reversed) {
    unsigned remaining = size * get_block_size(), warps = remaining / WARP;
    blocks.clear();
    blocks.resize(size, {{}, std::vector<Warp>(warps / size), std::vector<char>(shared_bytes, 0x7f)});
    cluster_barrier = {};
    while (fibers.size() < remaining) add_fiber();
    for (unsigned i = 0; i < remaining; i++) {
        Fiber &fiber = *fibers[i];
        fiber.block = i / get_block_size(), fiber.thread = i % get_block_size();
        fiber.awaited = nullptr, fiber.done = false;
    }
    for (bool progressed = true; remaining && progressed;) {
        progressed = false;
        for (unsigned i = 0; i < warps; i++) {
            while (resume_warp(reversed ? warps - 1 - i : i, first_block, reversed, remaining)) progressed = true;
        }
    }
    if (remaining) fibers.clear();  // they are blocked in the kernel
    return !remaining;
}

}  // namespace

extern "C" {

void __syncthreads() {
    Barrier &barrier = blocks[current->block].barrier;
    wait_for_barrier(barrier, barrier.arrive(get_block_size()));
}

void cluster_arrive() { current->cluster_round = cluster_barrier.arrive(blocks.size() * get_block_size()); }
void cluster_wait() { wait_for_barrier(cluster_barrier, current->cluster_round); }

double shuffle_xor(double value, int distance) {
    Warp &warp = blocks[current->block].warps[current->thread / WARP];
    unsigned lane = current->thread % WARP;
    double *values = warp.values[warp.barrier.round % 2];
    values[lane] = value;
    wait_for_barrier(warp.barrier, warp.barrier.arrive(WARP));
    return values[lane ^ distance];
}

char *get_block_shared_memory(int block) { return blocks.at(block < 0 ? current->block : block).shared.data(); }

// Returns false on a deadlock.
bool launch_grid(void (*entry)(void **), void **arguments, unsigned grid, unsigned x, unsigned y,
                 unsigned cluster, unsigned shared_bytes) {
    static bool reversed;
    reversed = !reversed;
    kernel = entry, parameters = arguments, gridDim = {grid, 1}, blockDim = {x, y};
    for (unsigned i = 0; i < grid; i += cluster) {
        if (!run_cluster(reversed ? grid - cluster - i : i, cluster, shared_bytes, reversed)) return false;
    }
    return true;
}
}
