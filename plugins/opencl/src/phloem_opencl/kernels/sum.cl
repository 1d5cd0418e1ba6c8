// Kahan summation: its error does not grow with the length, and it needs no wider type.
typedef struct {
    real total, compensation;
} KahanSum;

INLINE void add_term(KahanSum *sum, real term) {
    real corrected = term - sum->compensation, total = sum->total + corrected;
    real compensation = (total - sum->total) - corrected;
    sum->compensation = fabs(compensation) < INFINITY ? compensation : 0;
    sum->total = total;
}
