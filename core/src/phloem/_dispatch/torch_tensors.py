"""PyTorch tensors as operands. PyTorch is used only once the program has imported it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phloem._backends.selection import SCOPE
from phloem._base.errors import DTypeError, ParameterError
from phloem._device.dlpack import CapsuleProducer, get_exchange_api, list_data_types
from phloem._device.host import HOST
from phloem._dispatch.adapters import HOST_ADAPTERS, DLPackAdapter
from phloem._dispatch.operands import TorchOperand

TORCH_VIEWERS: dict[type, Callable[[Any], NDArray[Any] | None]] = {}
"""Maps `torch.Tensor`, once one has been seen, to the function from `_make_viewer`."""
_PROXY_MODULE = "torch.fx.experimental.proxy_tensor"
_MAX_STORAGE_BYTES = 1 << 40


def is_torch_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def share_torch_tensor(tensor: Any) -> TorchOperand:
    """`tensor` as an operand that shares its memory."""
    torch = sys.modules["torch"]
    if not TORCH_VIEWERS and hasattr(torch._C, "_to_dlpack_versioned"):
        TORCH_VIEWERS[torch.Tensor] = _make_viewer(torch)
        with suppress(AttributeError, ValueError):  # this PyTorch lacks something that it needs
            HOST_ADAPTERS.setdefault(torch.Tensor, _make_adapter(torch))
    viewer = TORCH_VIEWERS.get(type(tensor))
    if viewer and (array := viewer(tensor)) is not None:
        operand = TorchOperand(array, HOST)
    else:
        _check_untracked(tensor, torch)
        try:
            _check_has_data(tensor, torch)
            registry = SCOPE.get().get_registry()
            location = HOST if tensor.is_cpu else registry.get_producer_location(tensor)
            array = location.from_torch(tensor.resolve_neg() if tensor.is_neg() else tensor)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise DTypeError(
                f"cannot use this PyTorch tensor of {tensor.dtype} on {tensor.device} ({error}): "
                "pass a dense one that holds data, on a device that a plugin provides"
            ) from error
        operand = TorchOperand(array, location)
    operand.tensor = tensor
    return operand


def _make_viewer(torch: Any) -> Callable[[Any], NDArray[Any] | None]:
    """A function that gives a NumPy view of an ordinary CPU tensor, and None for any other.

    It makes the checks of `share_torch_tensor` in their cheapest form, and None only means that
    the full ones must decide.
    """
    forward_ad, modules, bfloat16 = torch.autograd.forward_ad, sys.modules, torch.bfloat16
    export_capsule, is_tracing = torch._C._to_dlpack_versioned, torch._C._is_tracing
    from_dlpack = np.from_dlpack

    def view_tensor(tensor: Any) -> NDArray[Any] | None:
        if (
            tensor.requires_grad
            or not tensor.is_cpu
            or tensor.is_neg()
            or forward_ad._current_level >= 0
            or is_tracing()
            or (_PROXY_MODULE in modules and _is_recording_graph(torch))
        ):
            return None
        try:
            if tensor.data_ptr() < _MAX_STORAGE_BYTES and _has_null_storage(tensor):
                return None
            if tensor.dtype is bfloat16:
                return HOST.from_torch(tensor)  # type: ignore[no-any-return]
            producer: Any = CapsuleProducer()
            producer.capsule = export_capsule(tensor)
            return from_dlpack(producer)
        except (TypeError, ValueError, RuntimeError, BufferError):
            return None

    return view_tensor if hasattr(forward_ad, "_current_level") else lambda _: None


def _make_adapter(torch: Any) -> DLPackAdapter:
    """The checks of `_make_viewer`, for compiled code. Under any of PyTorch's modes they miss."""
    bindings = torch._C
    get_forward_level = partial(getattr, torch.autograd.forward_ad, "_current_level")
    return DLPackAdapter(
        get_exchange_api(torch.Tensor),
        list_data_types(),
        state_guards=(
            (get_forward_level, -1),
            (bindings._is_tracing, False),
            (bindings._len_torch_dispatch_stack, 0),
            (bindings._is_torch_function_mode_enabled, False),
        ),
        array_guards=((attrgetter("requires_grad"), False), (torch.Tensor.is_neg, False)),
        low_address_guards=((torch.Tensor.storage_offset, 0),),
        min_address=_MAX_STORAGE_BYTES,
        record_writes=bindings._increment_version,
    )


def _check_untracked(tensor: Any, torch: Any) -> None:
    """Raise if PyTorch is recording what is computed from `tensor`, since it cannot see ops."""
    forward_ad = torch.autograd.forward_ad
    may_be_dual = getattr(forward_ad, "_current_level", 0) >= 0  # asking each tensor is slow
    if tensor.requires_grad or (may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None):
        raise ParameterError(
            "a PyTorch tensor requires a gradient, which phloem would not carry: "
            "pass tensor.detach()"
        )
    if torch._C._is_tracing() or (_PROXY_MODULE in sys.modules and _is_recording_graph(torch)):
        raise ParameterError(
            "PyTorch is tracing this tensor, and would record the result as a constant: call "
            "phloem outside the traced function, or use torch.compile"
        )


def _is_recording_graph(torch: Any) -> bool:
    """Whether `make_fx` is at work, alone or for `torch.export`."""
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    return bool(has_mode) and sys.modules[_PROXY_MODULE].get_proxy_mode() is not None


def _check_has_data(tensor: Any, torch: Any) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{type(tensor).__name__} overrides __torch_dispatch__")
    if tensor.numel() and _has_null_storage(tensor):
        raise ValueError("its data pointer is null")


def _has_null_storage(tensor: Any) -> bool:
    """True of a tensor under `functionalize`, or whose storage was freed, and of their views."""
    return bool(tensor.data_ptr() == tensor.storage_offset() * tensor.element_size())
