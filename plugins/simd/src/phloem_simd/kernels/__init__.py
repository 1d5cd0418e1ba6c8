"""The kernel generators, one module or package for each family of ops."""
