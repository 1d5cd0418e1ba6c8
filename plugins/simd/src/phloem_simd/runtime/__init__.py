"""What runs compiled kernels: the task ABI, threads, memory and the entry points from Python."""
