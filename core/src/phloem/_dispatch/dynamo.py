"""Keeps `torch.compile` out of phloem, so that a call is a graph break and runs as usual.

Its tracer, Dynamo, would otherwise replace the NumPy calls inside phloem with PyTorch's emulation
of them. Its own opt-outs need PyTorch imported, so they are applied when it first meets phloem.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
_ENTRY_CODE: list[CodeType] = []


def hide_from_dynamo(function: F) -> F:
    """Mark a function that every call on a PyTorch tensor reaches early. Calls cost no more."""

    def call_eagerly(*args: Any, **kwargs: Any) -> Any:
        _exclude_packages()
        sys.modules["torch"]._dynamo.graph_break()
        return function(*args, **kwargs)

    _ENTRY_CODE.extend([function.__code__, call_eagerly.__code__])
    vars(function)["_torchdynamo_inline"] = call_eagerly  # what Dynamo traces in its place
    return function


def _exclude_packages() -> bool:
    """Skip the files of phloem and its plugins, and all that the marked functions call."""
    if _ENTRY_CODE:
        torch = sys.modules["torch"]
        for name in [name for name in sys.modules if name.startswith("phloem") and "." not in name]:
            torch._dynamo.trace_rules.add(name)
        eval_frame = torch._C._dynamo.eval_frame
        if hasattr(eval_frame, "set_code_exec_strategy"):
            skip = eval_frame._FrameAction.SKIP
            for code in _ENTRY_CODE:
                eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
        _ENTRY_CODE.clear()
    return True


vars(_exclude_packages)["_dynamo_marked_constant"] = True  # Dynamo runs it instead of tracing it
