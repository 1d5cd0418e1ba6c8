"""Whole models: the examples, beside the same networks and weights in other libraries."""

from phloem.bench.case import Case

WORKLOAD = "benchmarks.models.workload"
CASES = [
    *(Case(WORKLOAD, "resnet18", ((batch, 3, 224, 224),)) for batch in (1, 16)),
    Case(WORKLOAD, "gpt2_prompt", ((256,),)),
    Case(WORKLOAD, "gpt2_generation", ((8,),), {"token_count": 32}),
    Case(WORKLOAD, "digits_training", ((64, 1, 8, 8),)),
]
