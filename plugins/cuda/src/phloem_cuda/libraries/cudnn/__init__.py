"""The `cudnn` backend: the binding in `library`, and each op's kernel in `table`."""
