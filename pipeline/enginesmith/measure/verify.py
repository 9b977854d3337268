"""Compares something that runs with the reference, by the rules of its precision."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from pathlib import Path

from enginesmith import backends
from enginesmith.core.errors import EnginesmithError, brief
from enginesmith.core.records import OutputParity, Parity, Verdict
from enginesmith.core.samples import Arrays, Sample, describe, point_of, unique
from enginesmith.core.targets import Target
from enginesmith.jobs import workers
from enginesmith.measure.accuracy import Scores
from enginesmith.measure.bundle import Bundle
from enginesmith.measure.parity import RelativeL2, largest_error, malformed, untied

Run = Callable[[Arrays], Arrays]


def verify_artifact(artifact: Path, target: Target, bundle: Bundle) -> Verdict:
    """Run the saved file on its own runtime."""
    options = target.options
    relaxed = getattr(options, "tf32", False) or getattr(options, "inference_precision", None) in ("bf16", "f16")
    with backends.backend(target.backend).open_artifact(artifact, target) as runner:
        verdict = verify(runner, bundle, "fp16" if relaxed and target.precision == "fp32" else target.precision)
        verdict.runtime = runner.details()
    verdict.parity.ran_on = f"{target.backend} on {target.device}"
    kernels = verdict.runtime.get("kernels")
    if target.precision == "int8" and target.device_kind == "cpu" and kernels and not {"i8", "u8"} & kernels.keys():
        verdict.failure = verdict.failure or f"no layer runs on an INT8 kernel ({kernels}), so this is not INT8"
    if target.precision == "fp16" and target.device_kind == "cpu":
        verdict.parity.notes.append(
            f"on this CPU FP16 is storage; it computes in {verdict.runtime.get('computes_in', 'f32')}"
        )
    return verdict


def verify(run: Run, bundle: Bundle, precision: str) -> Verdict:
    judge = _Judge(run, bundle, precision)
    try:
        judge.run_all()
    except EnginesmithError as error:
        judge.failures.append(str(error))
    return judge.verdict()


class _Judge:
    def __init__(self, run: Run, bundle: Bundle, precision: str) -> None:
        self.run, self.bundle, self.is_int8 = run, bundle, precision == "int8"
        self.limits, self.l2 = bundle.limits(precision), RelativeL2()
        self.parity = Parity(measure="relative L2" if self.is_int8 else "largest difference over largest value")
        self.failures: list[str] = []
        judged = bundle.prepared.counts.get("evaluation") and (bundle.prepared.labelled or bundle.accuracy.metric)
        self.scores = Scores(bundle.accuracy) if judged else None

    def run_all(self) -> None:
        bundle, signature = self.bundle, self.bundle.signature
        for sample in itertools.chain(bundle.samples(), bundle.data("held_out"), bundle.data("evaluation")):
            point, real = point_of(signature, sample.inputs), sample.kind in ("held_out", "evaluation")
            where = f"at {describe(point)}" + {"random": ""}.get(
                sample.kind, f" on the {sample.kind.replace('_', '-')} input"
            )
            try:
                got = untied(self.run(sample.inputs), sample.outputs)
            except Exception as error:
                raise EnginesmithError(f"it fails {where}: {brief(error, 300)}") from error
            for name, want in sample.outputs.items():
                data_sized = self.is_int8 and name in got and self._is_data_sized(name, got[name].shape, want.shape)
                if not data_sized and (problem := malformed(name, got, want)):
                    raise EnginesmithError(f"{problem} {where}")
            if self.is_int8 and real:
                self.l2.add(got, sample.outputs)
            elif not self.is_int8 and not (sample.kind == "evaluation" and self.scores):
                self._compare(got, sample, where)
            if self.scores and sample.kind == "evaluation":
                self.scores.add(got, sample, signature.count(point))
            self.parity.shapes = unique([*self.parity.shapes, point])
            self.parity.samples += signature.count(point)
            if real:
                workers.progress(f"{self.parity.samples} samples")

    def _is_data_sized(self, name: str, got: tuple[int, ...], want: tuple[int, ...]) -> bool:
        """A detector in INT8 may find another number of boxes. Only a task metric can judge that."""
        declared = next(spec.shape for spec in self.bundle.signature.outputs if spec.name == name)
        free = [isinstance(size, str) and size not in self.bundle.signature.dims for size in declared]
        return (
            bool(self.scores)
            and len(got) == len(want)
            and got != want
            and all(a == b or f for a, b, f in zip(got, want, free))
        )

    def _compare(self, got: Arrays, sample: Sample, where: str) -> None:
        for name, want in sample.outputs.items():
            error, limit = largest_error(got[name], want), self.limits.of(name, want.dtype.kind == "f")
            worst = self.parity.outputs.get(name)
            if worst is None or error > (worst.error or 0):
                point = point_of(self.bundle.signature, sample.inputs)
                self.parity.outputs[name] = OutputParity(error=min(error, 1e30), limit=limit, dims=point)
            if error > limit:
                self.failures.append(f"output '{name}' is off by {error:.3g} (limit {limit:.3g}) {where}")

    def verdict(self) -> Verdict:
        verdict = Verdict(parity=self.parity)
        decides = False
        if self.scores:
            verdict.accuracy, decides = self.scores.result(), self.scores.can_decide()
            accuracy = verdict.accuracy
            if accuracy.drop is not None and not decides:
                self.parity.notes.append(
                    "the reference scores like chance on these labels, so the limit on error decides"
                )
            elif accuracy.drop is not None and accuracy.drop > self.bundle.accuracy.max_drop + 1e-9:
                self.failures.append(
                    f"{accuracy.metric} falls from {accuracy.reference:.4g} to "
                    f"{accuracy.engine:.4g} on {accuracy.samples} "
                    f"samples, more than max_drop {accuracy.max_drop:g}"
                )
        for name, error in self.l2.errors().items():
            limit = None if decides and not self.limits.override else self.limits.of(name)
            self.parity.outputs[name] = OutputParity(error=error if math.isfinite(error) else None, limit=limit)
            if limit is not None and not error <= limit:
                self.failures.append(
                    f"output '{name}' has a relative L2 error of {error:.3g} on unseen data (limit {limit:g})"
                )
        if not self.parity.outputs and not self.failures:
            self.failures.append("no saved sample lies within this target's `dims`, so nothing proves it")
        self.parity.error = max((o.error for o in self.parity.outputs.values() if o.error is not None), default=None)
        verdict.failure = self.failures[0] if self.failures else None
        return verdict
