"""Code generation: LLVM IR, its compilation, vectors and math functions."""
