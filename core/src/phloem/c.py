"""Formulas as C, for backends whose kernels are in CUDA C++, OpenCL C or the like.

`emit` writes the functions below. A kernel template decides which thread takes which element, and
calls them. `in` has a value for each of the formula's inputs, and `pass` and `term` should be
constants where they are called, so that the compiler drops the branches on them.

    INPUTS, PASSES, TERMS                    how many inputs, passes, and terms in a pass at most
    Row                                      the values that all elements of a row share
    void start_row(row, in, real length)     from those inputs that do not vary along a row
    int term_count(pass)
    void terms(pass, row, in, real *out)     what one element adds to each reduction of the pass
    bool is_sum(pass, term)                  for a template that accumulates sums more precisely
    real identity(pass, term)
    real combine(pass, term, a, b)
    void finish_pass(pass, row, totals)      given each reduction's result
    real result(row, in)

`terms` and `result` start from the inputs each time, so their source is quadratic in the number of
passes. With `carry=True` it is linear, and a formula may have several results. They give way to:

    Element                                  the values that one element keeps between passes
    void run_pass(pass, row, in, element, real *out)
                                             as `terms`, and for `pass == PASSES` every result. An
                                             element needs each earlier pass first.

If the formula uses `row_index`, the macro ROW_INDEX is defined, and the template puts the element's
index in its row at `in[ROW_INDEX]`, after the formula's own inputs. `INPUTS` counts it.

An elementwise op has no passes. The template first defines the type `real`, the qualifier
`FUNCTION`, and `INFINITY` and `NAN` if its language lacks them.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from phloem.formula import COMPARISONS, REDUCTIONS, Formula, Node, walk

__all__ = ["EXPRESSIONS", "emit", "find_lifetimes", "literal"]

_LIBRARY = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh")
EXPRESSIONS: Mapping[str, str] = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "muladd": "fma({}, {}, {})",
    "neg": "-{}",
    "abs": "fabs({})",
    "copysign": "copysign({}, {})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "where": "{} ? {} : {}",
    "pow": "pow({}, {})",
    **{name: name + "({})" for name in _LIBRARY},
    "row_max": "fmax({}, {})",
    "row_maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "row_minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "row_sum": "{} + {}",
    "row_product": "{} * {}",
    "row_length": "length",
    "row_index": "in[ROW_INDEX]",
}
"""Each primitive, with functions overloaded by type. A reduction's is how two terms combine."""

_IDENTITIES = {
    "row_max": -math.inf,
    "row_maximum": -math.inf,
    "row_minimum": math.inf,
    "row_sum": 0.0,
    "row_product": 1.0,
}


def literal(value: float, double: bool) -> str:
    """`value` rounded to float64 if `double`, and otherwise to float32.

    >>> literal(0.5, double=False), literal(-2, double=True), literal(1e300, double=False)
    ('0.5f', '(-2.0)', '((real)INFINITY)')
    """
    with np.errstate(over="ignore"):
        rounded = float(value if double else np.float32(value))
    if not math.isfinite(rounded):
        return f"((real){repr(rounded).upper().replace('INF', 'INFINITY')})"
    text = repr(rounded) + ("" if double else "f")
    return f"({text})" if text.startswith("-") else text


def emit(
    formula: Formula,
    double: bool,
    expressions: Mapping[str, str] = EXPRESSIONS,
    *,
    carry: bool = False,
) -> str:
    """The source of `formula`, which was recorded for float64 if `double`.

    Parameters
    ----------
    expressions
        The C of each primitive.
    carry
        Whether to emit `Element` and `run_pass`, instead of `terms` and `result`.
    """
    return _Emitter(formula, double, expressions).emit_source(carry)


def find_lifetimes(formula: Formula) -> dict[Node, range]:
    """The passes in which each per-element value is live under `emit(..., carry=True)`.

    Returns
    -------
    dict
        For each node that is computed, arguments first, the range from the pass that computes it
        to the last that reads it. The results count as pass `len(formula.passes)`.
    """
    lifetimes: dict[Node, range] = {}

    def is_known(node: Node) -> bool:
        return node in lifetimes or not (node.varies and node.arguments)

    for index, targets in enumerate(_list_targets(formula)):
        for node in walk(targets, is_known):
            if node in lifetimes or not is_known(node):
                lifetimes[node] = range(lifetimes.get(node, range(index, index)).start, index + 1)
    return lifetimes


def _list_targets(formula: Formula) -> list[Sequence[Node]]:
    """The terms of each pass, and then the results."""
    return [*([node.arguments[0] for node in group] for group in formula.passes), formula.results]


class _Emitter:
    def __init__(self, formula: Formula, double: bool, expressions: Mapping[str, str]) -> None:
        self.formula, self.double, self.expressions = formula, double, expressions
        nodes = [node for node in walk(formula.results) if node.primitive != "constant"]
        self.names = {node: f"v{number}" for number, node in enumerate(nodes)}
        self.shared = [node for node in nodes if not node.varies]

    def emit_source(self, carry: bool) -> str:
        passes = self.formula.passes
        input_count, has_row_index = len(self.formula.inputs), bool(self.formula.row_index)
        structs = self.declare_struct("Row", self.shared)
        if carry:
            lifetimes = find_lifetimes(self.formula)
            carried = [node for node, lifetime in lifetimes.items() if len(lifetime) > 1]
            structs += self.declare_struct("Element", carried)
            element_functions = self.emit_run_pass(lifetimes)
        else:
            element_functions = self.emit_terms_and_result()
        reductions = {
            f"pass == {number} && term == {term}": node.primitive
            for number, group in enumerate(passes)
            for term, node in enumerate(group)
        }
        identities = [
            f"if ({case}) return {literal(_IDENTITIES[primitive], self.double)};"
            for case, primitive in reductions.items()
        ]
        combinations = [
            f"if ({case}) return {self.expressions[primitive].format('a', 'b')};"
            for case, primitive in reductions.items()
        ]
        sums = [f"if ({case}) return true;" for case, how in reductions.items() if how == "row_sum"]
        counts = [f"if (pass == {n}) return {len(group)};" for n, group in enumerate(passes)]
        functions = {
            "void start_row(Row *row, const real *in, real length)": self.emit_row_values(0),
            "int term_count(int pass)": [*counts, "return 0;"],
            "bool is_sum(int pass, int term)": [*sums, "return false;"],
            "real identity(int pass, int term)": [*identities, "return 0;"],
            "real combine(int pass, int term, real a, real b)": [*combinations, "return 0;"],
            "void finish_pass(int pass, Row *row, const real *totals)": _branch_on_pass(
                [self.emit_row_values(number + 1) for number in range(len(passes))]
            ),
            **element_functions,
        }
        lines = [
            f"#define INPUTS {input_count + has_row_index}",
            *[f"#define ROW_INDEX {input_count}"] * has_row_index,
            f"#define PASSES {len(passes)}",
            f"#define TERMS {max(map(len, passes), default=1)}",
            *structs,
        ]
        for signature, body in functions.items():
            lines += _format_block(f"FUNCTION {signature}", body)
        return "\n".join(lines) + "\n"

    def declare_struct(self, name: str, nodes: Sequence[Node]) -> list[str]:
        fields = [f"{_get_type(node)} {self.names[node]};" for node in nodes] or ["char none;"]
        return _format_block("typedef struct", fields, f" {name};")

    def emit_terms_and_result(self) -> dict[str, list[str]]:
        result = self.formula.result
        return {
            "void terms(int pass, const Row *row, const real *in, real *out)": _branch_on_pass(
                [self.emit_terms(group) for group in self.formula.passes]
            ),
            "real result(const Row *row, const real *in)": [
                *self.emit_element_values([result]),
                f"return {self.get_name(result)};",
            ],
        }

    def emit_run_pass(self, lifetimes: Mapping[Node, range]) -> dict[str, list[str]]:
        for node in walk(self.formula.results):
            if len(lifetimes.get(node, ())) > 1:
                self.names[node] = f"element->{self.names[node]}"
            elif node.varies and not node.arguments:
                self.names[node] = self.emit_expression(node)
        all_targets = _list_targets(self.formula)
        bodies: list[list[str]] = [[] for _ in all_targets]
        for node, lifetime in lifetimes.items():
            declaration = "" if len(lifetime) > 1 else f"{_get_type(node)} "
            statement = f"{declaration}{self.get_name(node)} = {self.emit_expression(node)};"
            bodies[lifetime.start].append(statement)
        for body, targets in zip(bodies, all_targets, strict=True):
            body += [f"out[{index}] = {self.get_name(node)};" for index, node in enumerate(targets)]
        parameters = "int pass, const Row *row, const real *in, Element *element, real *out"
        return {f"void run_pass({parameters})": _branch_on_pass(bodies)}

    def get_name(self, node: Node) -> str:
        if node.primitive == "constant":
            return literal(node.value, self.double)
        return self.names[node] if node.varies else f"row->{self.names[node]}"

    def emit_expression(self, node: Node) -> str:
        if node.primitive == "input":
            return f"in[{self.formula.inputs.index(node)}]"
        if node.primitive in REDUCTIONS:
            return f"totals[{self.formula.passes[node.depth - 1].index(node)}]"
        return self.expressions[node.primitive].format(*map(self.get_name, node.arguments))

    def emit_row_values(self, depth: int) -> list[str]:
        """Statements that set the row's values that are known after `depth` passes."""
        nodes = [node for node in self.shared if node.depth == depth]
        return [f"{self.get_name(node)} = {self.emit_expression(node)};" for node in nodes]

    def emit_element_values(self, targets: Sequence[Node]) -> list[str]:
        """Statements that compute what `targets` need for one element."""
        nodes = [node for node in walk(targets, lambda node: not node.varies) if node.varies]
        return [
            f"{_get_type(node)} {self.get_name(node)} = {self.emit_expression(node)};"
            for node in nodes
        ]

    def emit_terms(self, reductions: Sequence[Node]) -> list[str]:
        targets = [node.arguments[0] for node in reductions]
        stores = [f"out[{term}] = {self.get_name(node)};" for term, node in enumerate(targets)]
        return self.emit_element_values(targets) + stores


def _get_type(node: Node) -> str:
    return "bool" if node.primitive in COMPARISONS else "real"


def _format_block(head: str, body: Sequence[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}" + tail]


def _branch_on_pass(bodies: Sequence[Sequence[str]]) -> list[str]:
    return [
        line for n, body in enumerate(bodies) for line in _format_block(f"if (pass == {n})", body)
    ]
