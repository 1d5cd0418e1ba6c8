"""The `cuda` backend's kernels for structured ops, which have no formula."""
