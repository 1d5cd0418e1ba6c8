"""The packages that this plugin requires, and how to install them."""

from phloem import BackendError

INSTALL_HINT = 'pip install "phloem-cuda[cuda13]", or [cuda12] for a CUDA 12 driver'


def require_cupy() -> None:
    """Raise `BackendError` unless a supported version of CuPy can be imported."""
    try:
        import cupy
    except ImportError as error:
        raise BackendError(f"CuPy cannot be imported ({error}): {INSTALL_HINT}") from None
    if not (14, 2) <= tuple(map(int, cupy.__version__.split(".")[:2])) < (15,):
        raise BackendError(f"CuPy is {cupy.__version__}, not 14.2 or a later 14: {INSTALL_HINT}")
