"""A workload's adapter is its module for one library. Only that library's worker imports it."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from phloem.bench.case import Case, Implementation, PreparedCall, UnsupportedCaseError


def import_adapter(case: Case, implementation: Implementation) -> ModuleType:
    """Return the module that is beside the case's workload and is named after the library."""
    package = case.workload.rpartition(".")[0]
    name = f"{package}.{implementation.library.replace('.', '_')}"
    if find_spec(name) is None:
        raise UnsupportedCaseError
    return import_module(name)


def prepare_case(case: Case, implementation: Implementation) -> PreparedCall:
    """Return the result of the adapter's `prepare_call(case, variant)`."""
    return import_adapter(case, implementation).prepare_call(case, implementation.variant)
