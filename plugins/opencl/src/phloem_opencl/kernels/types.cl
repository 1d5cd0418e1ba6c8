// The dtypes, by NumPy's names. Every program starts with this file.
//
// REAL           the dtype of the arithmetic. It is an integer type only in a copy.
// REAL_IS_FLOAT  whether it is float32 or float64
// USES_FLOAT64   whether the program uses float64 at all
// GROUP_SIZE     the size of a work-group

// Formulas use `muladd` explicitly. Implicit contraction would make results depend on the layout.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define UNROLL _Pragma("unroll")

// A dtype's name is only used in token pasting: `float16` and `int8` are OpenCL vector types.
#define PASTE(prefix, dtype) prefix##dtype
#define STORED(dtype) PASTE(stored_, dtype)
#define LOAD(dtype, from) PASTE(load_, dtype)(from)
#define STORE(dtype, to, value) PASTE(store_, dtype)(to, value)

typedef uchar stored_boolean, stored_uint8;
typedef ushort stored_uint16, stored_float16, stored_bfloat16;
typedef uint stored_uint32;
typedef ulong stored_uint64;
typedef char stored_int8;
typedef short stored_int16;
typedef int stored_int32;
typedef long stored_int64;
typedef float stored_float32;
#if USES_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double stored_float64;
#endif

typedef STORED(REAL) real;

#define DEFINE_ACCESSORS(dtype, type, converted_value) \
    INLINE type load_##dtype(global const type *from) { return *from; } \
    INLINE void store_##dtype(global type *to, real value) { *to = converted_value; }

#if REAL_IS_FLOAT
// A float saturates, and NaN gives 0. `(real)high` is either `high` or `high + 1`.
#define DEFINE_INTEGER(dtype, type, low, high) DEFINE_ACCESSORS(dtype, type, \
    value != value ? 0 : value <= (real)low ? low : value >= (real)high ? high : (type)value)
#else
#define DEFINE_INTEGER(dtype, type, low, high) DEFINE_ACCESSORS(dtype, type, (type)value)
#endif

DEFINE_INTEGER(uint8, uchar, 0, UCHAR_MAX)
DEFINE_INTEGER(uint16, ushort, 0, USHRT_MAX)
DEFINE_INTEGER(uint32, uint, 0, UINT_MAX)
DEFINE_INTEGER(uint64, ulong, 0, ULONG_MAX)
DEFINE_INTEGER(int8, char, SCHAR_MIN, SCHAR_MAX)
DEFINE_INTEGER(int16, short, SHRT_MIN, SHRT_MAX)
DEFINE_INTEGER(int32, int, INT_MIN, INT_MAX)
DEFINE_INTEGER(int64, long, LONG_MIN, LONG_MAX)
DEFINE_ACCESSORS(float32, float, (float)value)
#if USES_FLOAT64
DEFINE_ACCESSORS(float64, double, (double)value)
#endif

INLINE uchar load_boolean(global const uchar *from) { return *from != 0; }
INLINE void store_boolean(global uchar *to, real value) { *to = value != 0; }

// Sets the last bit of an inexact result, so that rounding it again equals rounding `value` once.
INLINE float round_to_odd(real value) {
#if !REAL_IS_FLOAT
    ulong magnitude = abs(value);
    int shift = max(64 - FLT_MANT_DIG - (int)clz(magnitude), 0);
    ulong kept = magnitude >> shift;
    float rounded = (float)((kept | (kept << shift != magnitude)) << shift);
    return value < 0 ? -rounded : rounded;
#else
    float nearest = (float)value;
    if (sizeof(real) == sizeof(float) || nearest == value || value != value) return nearest;
    return as_float((as_uint(nearest) - (fabs((real)nearest) > fabs(value))) | 1);
#endif
}

INLINE float load_float16(global const ushort *from) {
    return vload_half(0, (global const half *)from);
}

INLINE void store_float16(global ushort *to, real value) {
    vstore_half_rte(round_to_odd(value), 0, (global half *)to);
}

INLINE float load_bfloat16(global const ushort *from) { return as_float((uint)*from << 16); }

INLINE void store_bfloat16(global ushort *to, real value) {
    uint bits = as_uint(round_to_odd(value));
    *to = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
