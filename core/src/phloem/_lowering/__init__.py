"""Helpers for backends that generate kernels."""
