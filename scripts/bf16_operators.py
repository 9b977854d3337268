"""The operators that TensorRT-RTX builds in FP32 and not in BF16. The exit status is 1 if one is not kept in FP32.

python scripts/bf16_operators.py
"""

from __future__ import annotations

import collections
import gc
import importlib
import sys

from enginesmith import backends
from enginesmith.compiler.precision import half
from enginesmith.compiler.rewrites.legacy_files import raise_opset
from enginesmith.compiler.support.trial import Inconclusive, attempt
from operator_cases import Case, standard_cases

CASES = 2  # of each operator


def refusal(case: Case, narrow: bool) -> str | None:
    """Empty where it builds, and None where ONNX has no BF16 for it."""
    setup = backends.TENSORRT_RTX.setup().changed(precision="bf16")
    form, model = backends.form(setup), case.load()[0]
    raise_opset(model, form.opset)
    if not (chosen := half.candidates(model, backends.Form(element=form.element))):
        return None
    half.convert(model, chosen if narrow else (), half.element(form))
    try:
        return attempt(model, setup, case.inputs, case.expected)[1]
    except Inconclusive as error:
        return str(error)


def main() -> int:
    importlib.import_module("tensorrt_rtx")
    cases, tried, lacking = standard_cases(), collections.Counter[str](), {}
    gc.freeze()
    for case in cases:
        if tried[op := case.proto.graph.node[0].op_type] < CASES and (why := refusal(case, narrow=True)) is not None:
            tried[op] += 1
            if why and not refusal(case, narrow=False):
                lacking[op] = why
    wide = backends.form(backends.TENSORRT_RTX.setup().changed(precision="bf16")).wide
    for op, why in lacking.items():
        print(f"{op}{'' if op in wide else ' (not kept in FP32)'}: {why}")
    print(f"{len(lacking)} of {len(tried)} operators")
    return bool(lacking.keys() - wide)


if __name__ == "__main__":
    sys.exit(main())
