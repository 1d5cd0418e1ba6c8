// Vectorized loads and stores, with conversion to and from the compute dtype.
//
// ELEMENT  the dtype of the arrays
// REAL     the compute dtype
#pragma once
#include <types.cuh>

using element = ELEMENT;
using real = REAL;

// N contiguous elements, which one instruction loads or stores.
template <class T, int N, bool = IS_HALF<T>> struct alignas(N * sizeof(T)) Vector {
    T lanes[N];
    FUNCTION real get(int lane) const { return lanes[lane]; }
    FUNCTION void set(const real *values) {
        UNROLL for (int lane = 0; lane < N; lane++) lanes[lane] = values[lane];
    }
};

template <class T, int N> struct alignas(N * 2) Vector<T, N, true> {
    uint32 words[N / 2];
    FUNCTION real get(int lane) const { return T::unpack_half(words[lane / 2], lane % 2); }
    FUNCTION void set(const real *values) {
        UNROLL for (int i = 0; i < N / 2; i++) {
            words[i] = T::pack_pair(round_to_odd(values[2 * i]), round_to_odd(values[2 * i + 1]));
        }
    }
};

template <class T> struct Vector<T, 1, true> {
    uint16 bits;
    FUNCTION real get(int) const { return T::unpack_half(bits, 0); }
    FUNCTION void set(const real *values) { bits = T::pack_pair(round_to_odd(values[0]), 0); }
};

template <int N, class T> FUNCTION Vector<T, N> load_vector(const T *address) {
    return *reinterpret_cast<const Vector<T, N> *>(address);
}

template <int N, class T> FUNCTION void store_vector(T *address, const real *values) {
    Vector<T, N> vector;
    vector.set(values);
    *reinterpret_cast<Vector<T, N> *>(address) = vector;
}

FUNCTION real load_element(const element *address) { return load_vector<1>(address).get(0); }
FUNCTION void store_element(element *address, real value) { store_vector<1>(address, &value); }
