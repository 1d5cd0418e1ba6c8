"""The `cuda` backend beside cuDNN, PyTorch and a copy: `--suite cuda cuda-launch`."""
