"""The ops whose operands differ in shape: reductions, windows, norms, products and the like.

A case's shapes are those of the forward op's operands. A peer's gradient is its backward pass
alone, which may use whatever its forward pass saved.
"""
