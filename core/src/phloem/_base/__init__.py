"""Errors, dtypes, layouts and caches, which depend on nothing else in phloem."""
