"""The samples of a model with `state`: its single calls, and sequences in which PyTorch carries its own state."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from enginesmith.backends.streams import Stream, without_state
from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError, EnginesmithError, suggest
from enginesmith.core.records import Point, Signature
from enginesmith.core.samples import Arrays, Sample, corner, describe, generate, point_of, within
from enginesmith.frontend.export.references import References, cannot_run
from enginesmith.measure.comparison import Run
from enginesmith.measure.parity import has_non_finite, largest_error

LONG, SHORT = 200, 4  # calls
_STEADY = 8  # values; fewer may all lie near zero by chance
MOST_BYTES = 16 << 20  # of a sequence's distinct inputs, and again of its answers


def references_for(subject: Any, signature: Signature, folder: Path) -> References:
    if signature.generation:
        from enginesmith.frontend.export.prompts import PromptReferences  # an ONNX source does without torch

        return PromptReferences(signature, folder, subject)
    return (StreamReferences if signature.state else References)(signature, folder, subject.run, subject.shaken)


def calls(run: Run, signature: Signature, frames: Iterable[Arrays]) -> Iterator[Sample]:
    """Each call with the state that it was given, until a state that grows has filled `dims`."""
    stream = Stream(run, signature)
    for frame in frames:
        if not within(point_of(signature, inputs := stream.completed(frame)), signature.dims):
            return
        yield Sample(inputs, stream(inputs))


def sequence(made: Iterable[Sample], signature: Signature, count: int, kind: str) -> tuple[Sample, Sample]:
    """Up to `count` calls as one sample, and the last by itself. Of large answers, only every few calls' are kept."""
    first = last = next(made := iter(made))
    first.kind, states = kind, set(signature.state.values())
    every = 1 + count * sum(x.nbytes for x in first.outputs.values()) // MOST_BYTES
    for index, last in enumerate(made, 1):
        shown = {name: x for name, x in last.outputs.items() if kind == "evaluation" and name not in states}
        frame = {name: x for name, x in last.inputs.items() if name not in signature.state}
        first.later.append(Sample(frame, shown if index % every else last.outputs, last.labels))
    if first.later:
        first.later[-1].outputs = last.outputs
    return first, Sample(last.inputs, last.outputs, kind=kind)


def repeated(frames: Sequence[Arrays], count: int) -> list[Arrays]:
    """Forwards and backwards, so that a stream that changes slowly still does."""
    return list(itertools.islice(itertools.cycle([*frames, *frames[-2:0:-1]]), count))


class StreamReferences(References):
    def __init__(self, signature: Signature, folder: Path, run: Run, shaken: Run) -> None:
        super().__init__(signature, folder, run, shaken)
        self._streamed: list[Point] = []
        self._drift: dict[str, float] = {}

    def gather(self, points: Iterable[Point], weights: int) -> None:
        self._check_wiring()
        super().gather(points, weights)

    def _check_wiring(self) -> None:
        signature, specs = self.signature, {spec.name: spec for spec in self.signature.inputs}
        for name in signature.state.keys() - specs.keys():
            raise ConfigError(f"state.{name}: the model has no such input; {suggest(name, specs)}")
        if not (frames := without_state(signature)).inputs:
            raise ConfigError("state: every input is a state, so a session would have nothing to take")
        point = corner(frames.dims, "max") | {
            name: dim.sizes[:2][-1] for name, dim in frames.dims.items() if name == frames.batch
        }
        inputs = generate(signature, point := corner(signature.dims, "min") | point, self._rng)
        try:
            outputs = self._run(inputs)
        except EnginesmithError:
            raise
        except Exception as error:
            raise cannot_run(point, error) from error
        for name, output in signature.state.items():
            if output not in outputs:
                raise ConfigError(f"state.{name}.from: the model has no output '{output}'; {suggest(output, outputs)}")
            got, spec = outputs[output], specs[name]
            free = [not frames.dims.keys() >= set(formulas.names(size)) for size in spec.shape]
            fits = all(grows or a == b for grows, a, b in zip(free, got.shape, inputs[name].shape))
            if got.dtype != spec.dtype or got.ndim != len(free) or not fits:
                raise ConfigError(
                    f"state.{name}.from: at {describe(point)} the output '{output}' is {got.dtype} {list(got.shape)}, "
                    f"which the input cannot take: it is {spec.dtype} {spec.shape}"
                )

    def add(self, points: Iterable[Point]) -> None:
        """The first point gets a long sequence. The others get a short one, which shows the wiring at their sizes."""
        super().add(points := list(points))
        frames = without_state(self.signature)
        for point in ({name: one[name] for name in frames.dims} for one in points):
            if point not in self._streamed:
                self._add_sequence(frames, point, SHORT if self._streamed else LONG)
                self._streamed.append(point)

    def _add_sequence(self, takes: Signature, point: Point, count: int) -> None:
        frames = [generate(takes, point, self._rng)]
        distinct = min(count, max(MOST_BYTES // max(sum(x.nbytes for x in frames[0].values()), 1), SHORT))
        frames = repeated(frames + [generate(takes, point, self._rng) for _ in range(distinct - 1)], count)

        def watched() -> Iterator[Sample]:
            """Rounding builds up too, and that noise is the model's own."""
            both = (calls(run, self.signature, frames) for run in (self._run, self._shaken))
            for index, (call, shaken) in enumerate(zip(*both), 1):
                if index == 1:
                    finite = not has_non_finite([call])
                elif finite and has_non_finite([call]):
                    raise EnginesmithError(
                        f"the model's own state is NaN or infinite after {index} calls on generated inputs; "
                        "give each input's `range`"
                    )
                for name, x in call.outputs.items():
                    if x.size >= _STEADY and x.dtype.kind == "f":
                        self._drift[name] = min(
                            max(largest_error(shaken.outputs[name], x), self._drift.get(name, 0)), 1
                        )
                yield call

        try:
            whole, last = sequence(watched(), self.signature, count, "random")
        except EnginesmithError:
            raise
        except Exception as error:
            raise cannot_run(point, error) from error
        self.samples.add(whole)
        if count == LONG:  # FP16 has to hold what the state has grown to
            self.samples.add(last)
        self.noise = {name: max(moved, self._drift.get(name, 0)) for name, moved in self.noise.items()}
