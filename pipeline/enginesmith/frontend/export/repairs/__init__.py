"""Repairs of PyTorch code that will not export, one in each file.

A repair is a function of a `Session`. It may replace calls, intercept torch functions and patch objects; all of
that lasts for one traced call. It notes itself when it really acts.
"""

from enginesmith.frontend.export.repairs import (
    attention_masks,
    autograd_functions,
    branches,
    caches,
    data_writes,
    detection,
    legacy_constructors,
    numpy_calls,
    pooling,
    recurrent,
    sizes,
)

# Without these the exporter is wrong on inputs that a test may not hold, so even the plain route has them.
ALWAYS = (attention_masks.repair,)
FOR_TRACING = (*ALWAYS, autograd_functions.repair, data_writes.repair, legacy_constructors.repair)
ALL = (
    *FOR_TRACING,
    caches.repair,
    sizes.repair,
    pooling.repair,
    recurrent.repair,
    detection.repair,
    numpy_calls.repair,
    branches.repair,
)
