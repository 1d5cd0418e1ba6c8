"""Launch plans and kernel source, and NVRTC to compile it. Nothing here needs a GPU."""
