"""Repairs of PyTorch code that will not export, one in each file.

A repair is a function of a `Session`. It may replace calls, intercept torch functions and patch objects; all of
that lasts for one traced call. It notes itself when it really acts.
"""

from enginesmith.frontend.export.repairs import (
    attention_masks,
    autograd_functions,
    bags,
    branches,
    caches,
    choices,
    chosen_loops,
    composites,
    custom_operators,
    data_writes,
    detection,
    flex_attention,
    gradients,
    legacy_constructors,
    numpy_calls,
    pooling,
    recurrent,
    sizes,
    skipped_turns,
    sparse,
)

# Even the plain route has these. Without them the exporter succeeds, with a graph that is wrong on inputs which a test
# may not hold, or that only ONNX Runtime can take.
ALWAYS = (attention_masks.repair, bags.repair)
FOR_TRACING = (*ALWAYS, autograd_functions.repair, data_writes.repair, legacy_constructors.repair)
ALL = (
    *FOR_TRACING,
    caches.repair,
    sizes.repair,
    pooling.repair,
    recurrent.repair,
    detection.repair,
    numpy_calls.repair,
    composites.repair,
    custom_operators.repair,
    flex_attention.repair,
    sparse.repair,
    branches.repair,
    choices.repair,
    chosen_loops.repair,
    skipped_turns.repair,
    gradients.repair,
)
