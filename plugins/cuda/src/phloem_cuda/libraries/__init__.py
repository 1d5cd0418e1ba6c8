"""Bindings for cuBLAS and cuDNN, and the kernels of the `cudnn` backend."""
