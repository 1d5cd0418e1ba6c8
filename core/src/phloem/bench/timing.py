"""The statistic: a round gives the median of its batches, and a case its fastest round."""

import statistics

from phloem.bench.case import BatchTimer

MIN_BATCH_SECONDS = 5e-4
MAX_WARM_UP_SECONDS = 1.0


def time_round(time_batch: BatchTimer, budget: float) -> float:
    """Return the median seconds per call, over as many batches as fill `budget` seconds."""
    # The first call wakes threads, fills caches and faults pages in, which a long one amortises.
    if (warm_up_seconds := time_batch(1)) > max(MAX_WARM_UP_SECONDS, budget):
        return warm_up_seconds
    call_count = 1
    while (seconds := time_batch(call_count)) < MIN_BATCH_SECONDS:
        call_count *= 2
    batch_seconds = [seconds]
    while sum(batch_seconds) < budget:
        batch_seconds.append(time_batch(call_count))
    return statistics.median_low(batch_seconds) / call_count
