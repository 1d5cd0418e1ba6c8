"""The late-bound table through which lower layers call functions that higher ones define.

A Tensor's operators call ops, whose dispatcher needs the Tensor class. `phloem.ops` and
`phloem._dispatch.creation` fill the table when they are imported, before any user code runs.
"""

from typing import Any

from phloem._schema.op import Op

FUNCTIONS: dict[str, Any] = {}
"""Core's ops, views and creation functions, by name."""


def list_builtin_ops() -> list[Op]:
    """Every op that core declares, each once."""
    return list(dict.fromkeys(entry.op for entry in FUNCTIONS.values() if hasattr(entry, "op")))
