"""The proof: everything that a bundle holds, run and compared."""

from __future__ import annotations

from pathlib import Path

from enginesmith import backends
from enginesmith.backends.streams import open_engine, without_state
from enginesmith.core.errors import listing
from enginesmith.core.precisions import FP16, PRECISIONS, Precision
from enginesmith.core.records import Verdict
from enginesmith.core.samples import corner, describe
from enginesmith.core.targets import Setup
from enginesmith.jobs import workers
from enginesmith.measure import sequences
from enginesmith.measure.bundle import JUDGING, Bundle
from enginesmith.measure.comparison import Comparison, Run


def verify_artifact(artifact: Path, setup: Setup, bundle: Bundle) -> Verdict:
    """Run the saved file on its own runtime."""
    precision, form = PRECISIONS[setup.precision], backends.form(setup)
    relaxed = backends.named(setup.backend).relaxed(setup)
    with open_engine(artifact, setup, bundle.signature) as runner:
        verdict = verify(runner, bundle, FP16 if relaxed and precision.exact else precision)
        verdict.runtime = runner.details()
    verdict.parity.ran_on = f"{setup.backend} on {setup.device}"
    kernels = verdict.runtime.get("kernels")
    if form.graph == "quantised" and setup.device_kind == "cpu" and kernels and not {"i8", "u8"} & kernels.keys():
        verdict.failure = verdict.failure or f"no layer runs on an INT8 kernel ({kernels}), so this is not INT8"
    if form.graph == "rounded" and setup.device_kind == "cpu":
        verdict.parity.notes.append(
            f"on this CPU FP16 is storage; it computes in {verdict.runtime.get('computes_in', 'f32')}"
        )
    return verdict


def verify(run: Run, bundle: Bundle, precision: Precision) -> Verdict:
    worst, (bundle, notes) = bundle.worst(), bundle.on_this_host()
    signature, scores = bundle.signature, bundle.scores()
    comparison = Comparison(bundle.limits(precision), signature, scores)
    comparison.run(run, bundle.samples(), whole_texts=True)
    for done, sample in enumerate(bundle.data(*JUDGING), 1):
        comparison.run(run if signature.state else worst.watching(run, sample), [sample], whole_texts=True)
        if scores and signature.generation and sample.kind == "evaluation":
            scores.add(*sequences.answered(run, sample, signature), bundle.count(sample))
        workers.progress(f"{done} batches")
    verdict = comparison.verdict()
    verdict.parity.notes += notes
    verdict.examples = worst.examples()
    if bundle.scored and not verdict.failure and verdict.accuracy.drop is None:
        verdict.parity.notes.append("no labelled sample lies within this target's `dims`, so max_drop was not applied")
    if signature.state and not verdict.failure:
        verdict.parity.notes.append(sequences.note(verdict.parity.shapes, signature))
    dims = without_state(signature).dims if signature.state else signature.dims  # a state's own sizes grow with it
    ends = [] if signature.generation else [corner(dims, "min"), corner(dims, "max")]
    unproven = [describe(end) for end in ends if not any(end.items() <= one.items() for one in verdict.parity.shapes)]
    if not verdict.failure and unproven:
        verdict.parity.notes.append(f"the folder has no data to compare values at {listing(unproven)}; deploy again")
    return verdict
