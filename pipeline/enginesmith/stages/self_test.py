"""`doctor --self-test`: a small built-in model through every path that this host has. It needs no torch and no ONNX."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from enginesmith import backends, cuda
from enginesmith.backends.tensorrt import trtexec
from enginesmith.config.schema import Accuracy, Benchmark
from enginesmith.config.targets import Target
from enginesmith.core import storage
from enginesmith.core.errors import EnginesmithError
from enginesmith.core.precisions import FP32, PRECISIONS
from enginesmith.core.records import Record, Signature, TargetReport, TensorSpec, Verdict
from enginesmith.core.samples import Sample, corner, point_of
from enginesmith.core.storage import Files
from enginesmith.core.targets import Dim, Setup
from enginesmith.cuda import dlpack
from enginesmith.cuda.tensors import Pool
from enginesmith.jobs.job import Job, Needs, Place
from enginesmith.measure.bundle import JUDGING, Bundle
from enginesmith.measure.comparison import Comparison
from enginesmith.runtime.engine import Engine
from enginesmith.stages import engines, servers
from enginesmith.stages.bench import samples_in
from enginesmith.stages.results import Results, record

MODEL = Path(__file__).with_name("self_test_model")  # scripts/self_test_model.py writes it
SIGNATURE = Signature(
    inputs=[
        TensorSpec(name="image", dtype="float32", shape=["batch", 16, "rows", 4]),
        TensorSpec(name="label", dtype="int64", shape=["batch"], range=(0, 9)),
    ],
    outputs=[TensorSpec(name="features", dtype="float32", shape=["batch", 32])],
    dims={"batch": Dim(min=1, opt=[1, 8], max=8), "rows": Dim(min=2, opt=[4], max=6)},
)
TIMING = Benchmark(seconds=0.1, warmup_seconds=0.05)
_VARIANTS: dict[str, dict[str, Any]] = {
    "no CUDA graph": {"cuda_graph": False},
    "2 streams": {"streams": 2},
    "pycuda": {"cuda_binding": "pycuda"},
}
_LAST_WORDS = 6000  # characters


class Line(Record):
    """One path, and how far it came."""

    name: str
    status: Literal["verified", "built", "skipped", "failed"] = "failed"
    reason: str | None = None
    error: float | None = None
    latency_ms: float | None = None
    compute_ms: float | None = None
    """Both are medians, at the largest batch."""
    target: TargetReport | None = None
    log: str | None = None
    """What the workers of a path that failed printed last."""


class OnGpu(Job[Verdict]):
    """Calls an engine from several threads, with tensors that come and go by DLPack and with arrays in between."""

    engine: Files
    target: Target
    bundle: Bundle

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, alone=True)

    def run(self, folder: Path) -> Verdict:
        target, samples = self.target, list(self.bundle.data(*JUDGING)) * 6
        device = cuda.open_device(target.device_index, getattr(target.options, "cuda_binding", "cuda-bindings"))
        comparison = Comparison(self.bundle.limits(PRECISIONS[target.precision]), SIGNATURE)

        def call(index: int, sample: Sample) -> dict[str, Any]:
            on_host = index % 5 == 4
            return engine({name: x if on_host else caller.upload(x) for name, x in sample.inputs.items()})

        def fetch(name: str, result: Any) -> Any:
            if not dlpack.on_gpu(result):
                return result
            with caller.stream() as stream:
                lent = dlpack.borrow(name, result, device.index, stream)
                return caller.copy_of(lent.pointer, lent.shape, lent.dtype, stream).numpy()

        with contextlib.closing(Pool(device)) as caller:
            runner = backends.driver(target).open_artifact(self.engine.path, target.setup)
            with Engine(runner, SIGNATURE, record(target, Results())) as engine, ThreadPoolExecutor(3) as threads:
                for sample, results in zip(samples, threads.map(call, itertools.count(), samples)):
                    comparison.add({name: fetch(name, one) for name, one in results.items()}, sample)
        return comparison.verdict()


class Trtexec(Job[tuple[Verdict, float]]):
    """The same plan on NVIDIA's runner: its answers, and its compute time at the sizes of our last timing."""

    program: str
    engine: Files
    setup: Setup
    bundle: Bundle

    def needs(self) -> Needs:
        return Needs(servers.RUNTIME, alone=True)

    def run(self, folder: Path) -> tuple[Verdict, float]:
        point = corner(SIGNATURE.dims, "opt", profile := 1)
        sample = next(one for one in self.bundle.data(*JUDGING) if point_of(SIGNATURE, one.inputs) == point)
        outputs, milliseconds = trtexec.run(self.program, self.engine.path, self.setup, sample.inputs, profile)
        comparison = Comparison(self.bundle.limits(PRECISIONS[self.setup.precision]), SIGNATURE)
        comparison.add(outputs, sample)
        return comparison.verdict(), milliseconds


def built_in_bundle() -> Bundle:
    return Bundle(SIGNATURE, (samples_in(MODEL),), {}, {}, Accuracy())


def graph_for(target: Setup) -> Files | None:
    form = backends.form(target)
    by_runtime = form.graph == "float" or (form.graph == "rounded" and form.in_ir)  # which rounds the FP32 graph itself
    path = MODEL / (FP32.name if by_runtime else target.precision) / storage.GRAPH
    return Files(path.parent, {path.name: storage.file_hash(path)}) if path.is_file() else None


@dataclass
class SelfTest:
    """Every step runs in a worker of its own, so that a crash fails one line."""

    place: Place
    log: Path

    def lines(self, backend: str) -> Iterator[Line]:
        for kind in backends.named(backend).devices:
            seen = set[str | None]()
            for device in itertools.chain([kind], (f"{kind}:{index}" for index in itertools.count(1))):
                target = Target(backend=backend, device=device, precision=self._precisions(backend, kind)[0])
                able = engines.capability(self.place, target.setup)
                if able.hardware not in seen and (able.hardware or not seen):  # one card of each type
                    yield from self._on_device(target)
                seen.add(able.hardware)
                if not able.hardware or kind not in ("cuda", "gpu"):
                    break

    def _precisions(self, backend: str, kind: str) -> list[str]:
        forms = backends.named(backend).forms.items()
        listed = [precision for (device, precision), form in forms if device == kind and not isinstance(form, str)]
        return [name for name in listed if kind != "npu" or not PRECISIONS[name].exact]  # which an NPU rightly refuses

    def _on_device(self, first: Target) -> Iterator[Line]:
        """Each precision, and then each variant in the first precision that ran. A reason to skip is given once."""
        name, paths, ran = f"{first.backend} on {first.device}", list[Line](), list[Target]()
        for precision in self._precisions(first.backend, first.device_kind):
            target = first.changed(precision=precision, name=precision)
            lines = self._path(f"{name}, {precision}", target, second_opinion=True)
            if lines[0].status != "skipped" or all(lines[0].reason != one.reason for one in paths):
                yield from lines
            paths.append(lines[0])
            ran += [target] if lines[0].status == "verified" else []
        if first.device_kind != "cuda" or all(one.status == "skipped" for one in paths):
            return
        for words, options in _VARIANTS.items():
            if options.keys() <= type(first.options).model_fields.keys():
                yield from self._path(f"{name}, {words}", [*ran, first][0].with_options(options), must_run=True)

    def _path(self, name: str, target: Target, must_run: bool = False, second_opinion: bool = False) -> list[Line]:
        results, bundle = Results(graph=graph_for(target)), built_in_bundle()

        def make(line: Line) -> None:
            results.able = able = self.place.do(engines.Probe(target.setup)).result
            if results.graph is None or not (able.run if must_run else able.build):
                line.status = "skipped"
                line.reason = able.reason if results.graph else "there is no built-in graph of this precision"
                return
            try:
                engines.make(self.place, target, bundle, results)
                if results.status == "verified":
                    engines.measure(self.place, target, bundle, results, TIMING)
            except EnginesmithError:
                results.status = "failed"
                raise
            finally:
                line.target, line.error = record(target, results), results.verdict.parity.error
            line.status, line.reason = line.target.status, results.reason
            for timing in line.target.benchmarks:
                if timing.latency_ms:
                    line.latency_ms = timing.latency_ms.p50
                    line.compute_ms = timing.compute_ms.p50 if timing.compute_ms else None

        def by_dlpack(line: Line) -> None:
            assert results.engine is not None
            line.status, line.reason = "skipped", dlpack.why_not_lend()
            if not line.reason:
                _judge(line, self.place.do(OnGpu(results.engine, target, bundle), line.name).result)

        def by_trtexec(line: Line) -> None:
            assert results.engine is not None
            line.status, line.reason = "skipped", "needs trtexec on the PATH"
            if program := trtexec.find():
                try:
                    job = Trtexec(program, results.engine, target.setup, bundle)
                    verdict, line.compute_ms = self.place.do(job, line.name).result
                except EnginesmithError as error:  # most often it is of another release than the Python package
                    line.reason = str(error)
                    return
                share = (lines[0].compute_ms or 0) / (line.compute_ms or 1)
                _judge(line, verdict, f"Enginesmith's compute time is {share:.2f} times this")

        lines = [self._line(name, make)]
        if lines[0].status == "verified" and target.device_kind == "cuda":
            lines.append(self._line(f"{name}, DLPack", by_dlpack))
            if second_opinion and trtexec.reads_plans_of(target):
                lines.append(self._line(f"{name}, trtexec", by_trtexec))
        return lines

    def _line(self, name: str, fill: Callable[[Line], None]) -> Line:
        line, start = Line(name=name), self.log.stat().st_size
        try:
            fill(line)
        except EnginesmithError as error:
            line.status, line.reason = "failed", str(error).replace("deploy.log", "the result file")
            line.log = self.log.read_bytes()[start:].decode(errors="replace")[-_LAST_WORDS:]
        return line


def _judge(line: Line, verdict: Verdict, remark: str | None = None) -> None:
    line.error = verdict.parity.error
    if verdict.failure:
        raise EnginesmithError(verdict.failure)
    line.status, line.reason = "verified", remark
