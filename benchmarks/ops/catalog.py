"""The ops that are timed: the call to make, and its operands' distributions."""

from dataclasses import dataclass, field, replace

from phloem.bench.case import Case

SLOPE, CEILING, SCALE, EXPONENT = 0.01, 6.0, 1.5, 1.7


@dataclass(frozen=True)
class OpSpec:
    function: str
    """Its name in phloem."""
    operands: tuple[str, ...] = ("x",)
    """For each, a distribution in `operands.py`, or "y" for the forward op's result."""
    parameters: dict[str, float | str] = field(default_factory=dict)
    per_row: bool = False


ONE_INPUT = {
    "relu": OpSpec("relu"),
    "clipped_relu": OpSpec("clipped_relu"),
    "leaky_relu": OpSpec("leaky_relu"),
    "elu": OpSpec("elu"),
    "sigmoid": OpSpec("sigmoid"),
    "log_sigmoid": OpSpec("log_sigmoid"),
    "tanh": OpSpec("tanh"),
    "softplus": OpSpec("softplus"),
    "silu": OpSpec("silu"),
    "gelu": OpSpec("gelu"),
    "gelu_tanh": OpSpec("gelu", parameters={"approximate": "tanh"}),
    "abs": OpSpec("abs"),
    "neg": OpSpec("neg"),
    "exp": OpSpec("exp"),
    "log": OpSpec("log", ("positive",)),
    "sin": OpSpec("sin"),
    "cos": OpSpec("cos"),
    "tan": OpSpec("tan"),
    "sqrt": OpSpec("sqrt", ("positive",)),
    "reciprocal": OpSpec("reciprocal", ("positive",)),
    "erf": OpSpec("erf"),
    "pow": OpSpec("pow", ("positive",), {"exponent": EXPONENT}),
    "pow_3": OpSpec("pow", parameters={"exponent": 3}),
    "scale": OpSpec("scale", parameters={"alpha": SCALE}),
    "logical_not": OpSpec("logical_not", ("sparse",)),
    "softmax": OpSpec("softmax", per_row=True),
    "log_softmax": OpSpec("log_softmax", per_row=True),
    "logsumexp": OpSpec("logsumexp", parameters={"keepdims": True}, per_row=True),
}
BINARY = {
    name: OpSpec(name, ("x", "positive"))
    for name in ("add", "sub", "mul", "div", "minimum", "maximum")
}
FROM_RESULT = ("relu", "sigmoid", "tanh", "softmax", "log_softmax")
GRADIENTS = {
    f"{name}_grad": replace(
        op,
        function=f"{op.function}_grad",
        operands=("y" if name in FROM_RESULT else op.operands[0], "dy"),
    )
    for name, op in ONE_INPUT.items()
}
FORWARD = ONE_INPUT | BINARY
OPS = FORWARD | GRADIENTS


def get_keywords(case: Case) -> dict[str, int]:
    """Return what every library's form of the op takes besides the operands."""
    return {"axis": -1, **case.options} if OPS[case.op].per_row else {}
