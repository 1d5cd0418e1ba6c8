"""Loads PyOpenCL and enumerates the devices, once for each process."""

from typing import TYPE_CHECKING

from phloem import BackendError
from phloem.plugin import SETUP_LOCK

if TYPE_CHECKING:
    import pyopencl as cl

    from phloem_opencl.device import Device

_devices: list["Device"] = []


def list_devices() -> list["Device"]:
    """List the devices of all platforms, the GPUs first.

    Raises
    ------
    BackendError
        If PyOpenCL cannot be imported, or finds no device.
    """
    if not _devices:
        with SETUP_LOCK:
            if not _devices:
                _devices.extend(_create_devices())
    return _devices


def _create_devices() -> list["Device"]:
    try:
        from phloem_opencl.disk_cache import redirect_unwritable_caches

        with redirect_unwritable_caches():
            import pyopencl.invoker  # noqa: F401 (it opens its cache when it is imported)

            handles = _query_drivers()
    except ImportError as error:
        raise BackendError(f"PyOpenCL cannot be imported ({error}): pip install pyopencl") from None
    from phloem_opencl.device import Device

    return [Device(index, handle) for index, handle in enumerate(handles)]


def _query_drivers() -> list["cl.Device"]:
    import pyopencl as cl

    handles, errors = [], []
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        platforms, errors = [], [str(error)]
    for platform in platforms:
        try:
            handles += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error as error:  # one vendor's broken driver must not hide the others
            errors.append(f"{platform.name}: {error}")
    if not handles:
        raise BackendError(
            f"OpenCL shows no device ({'; '.join(errors) or 'its drivers list none'}): install "
            "your GPU's OpenCL driver, or one for the CPU with `apt install pocl-opencl-icd`"
        )
    return sorted(handles, key=lambda device: not device.type & cl.device_type.GPU)
