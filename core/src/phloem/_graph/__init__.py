"""Tracing a function into a graph, and compiling that graph to fused kernels.

`tracer` records a `graph` by running the function on `proxies`, and `guards` decide for which
calls that graph holds. `inference` gives each value a dtype and a shape, `precision` and
`partition` decide which calls share a `kernel`, and `program` runs the kernels and the other calls.
"""
