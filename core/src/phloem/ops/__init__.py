"""The ops, one module for each family."""

import sys
from typing import TYPE_CHECKING

from phloem._schema.function_table import FUNCTIONS, list_builtin_ops
from phloem._schema.op import Op
from phloem.ops import _norm_residuals  # noqa: F401 (it declares backward rules)
from phloem.ops._docstrings import complete_docstring
from phloem.ops.activations import *  # noqa: F403
from phloem.ops.binary import *  # noqa: F403
from phloem.ops.layout import *  # noqa: F403
from phloem.ops.linear import *  # noqa: F403
from phloem.ops.normalisation import *  # noqa: F403
from phloem.ops.pooling import *  # noqa: F403
from phloem.ops.reductions import *  # noqa: F403
from phloem.ops.selection import *  # noqa: F403
from phloem.ops.softmaxes import *  # noqa: F403
from phloem.ops.training import *  # noqa: F403
from phloem.ops.unary import *  # noqa: F403
from phloem.ops.views import *  # noqa: F403

_FAMILIES = (
    "activations", "unary", "binary", "selection", "softmaxes", "reductions", "pooling",
    "views", "layout", "normalisation", "linear", "training",
)  # fmt: skip
_NAMES = [name for family in _FAMILIES for name in sys.modules[f"{__name__}.{family}"].__all__]
if not TYPE_CHECKING:  # a type checker follows the imports, but not a computed list
    __all__ = list(_NAMES)
FUNCTIONS.update({name: globals()[name] for name in _NAMES})
for _op in list_builtin_ops():
    complete_docstring(_op.function)


def declared() -> list[Op]:
    """Every op that core declares, each once. Views are not ops."""
    return list_builtin_ops()
