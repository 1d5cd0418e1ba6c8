// Definitions that precede a formula's source.
//
// PASS_COUNT  the number of passes in the formula

// Inlining and unrolling specialise each pass, but their compile time is quadratic in PASS_COUNT.
#if PASS_COUNT <= 8
#define FUNCTION INLINE
#define UNROLL_PASSES UNROLL
#else
#define FUNCTION static __attribute__((noinline))
#define UNROLL_PASSES _Pragma("nounroll")
#endif

// The primitives that differ from OpenCL's functions. They are macros because a copy's `real` may
// be an integer, and their arguments are only ever names and literals.

// LLVM 15 takes `x < 0 ? -0.0 : x` for a maximum, and so turns 0.0 into -0.0.
typedef int mask_float32;
typedef long mask_float64;
#define MASK(dtype) PASTE(mask_, dtype)
#define WHERE(condition, a, b) select((real)b, (real)a, (MASK(REAL))(bool)condition)

// PoCL's log1p drops the last bit of a number that is, or is nearly, subnormal.
#define LOG1P(x) (fabs(x) < 0x1p-60f ? x : log1p(x))

// PoCL's float64 exp overflows a little too early.
#define EXP_float32(x) exp(x)
#define EXP_float64(x) (exp(x > 709 ? x - 1 : x) * (x > 709 ? M_E : 1))
#define EXP_IN(dtype) PASTE(EXP_, dtype)
#define EXP(x) EXP_IN(REAL)(x)
