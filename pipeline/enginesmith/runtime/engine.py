"""`enginesmith.load`: runs what a deploy made, with one runtime and neither torch nor the model's code."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from typing_extensions import Self

from enginesmith import backends
from enginesmith.backends.streams import open_engine
from enginesmith.config.targets import Target
from enginesmith.core import decoding, folders, host, storage
from enginesmith.core.errors import ConfigError, EnginesmithError, listing, suggest
from enginesmith.core.generation import LOGITS
from enginesmith.core.records import Report, Signature, TargetReport
from enginesmith.core.samples import converted, point_of
from enginesmith.cuda import dlpack
from enginesmith.runtime import ranking
from enginesmith.runtime.session import Session, prompt_of

_SETTLING_SECONDS = 0.1


class Engine:
    """Named NumPy arrays, or tensors on its GPU, in and out. The caller owns the results, and calls are thread-safe."""

    def __init__(self, runner: backends.Runner, signature: Signature, target: TargetReport) -> None:
        self._runner: backends.Runner | None = runner
        self._signature = signature
        self.name, self.backend, self.precision = target.name, target.backend, target.precision
        self.inputs, self.outputs, self.dims = signature.inputs, signature.outputs, signature.dims
        self._input_types = {spec.name: np.dtype(spec.dtype) for spec in signature.inputs}
        self._output_types = {spec.name: np.dtype(spec.dtype) for spec in signature.outputs}
        self._accepted: tuple[tuple[int, ...], ...] | None = None
        self._device = target.device
        self._calls: list[None] = []  # one item for each call in flight; a list changes atomically
        self._inherited, self._last_work = False, time.monotonic()
        self._why_closed = "the engine is closed"
        _ENGINES.add(self)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._working() as runner:
            arrays, on_gpu = self._taken(inputs, self._input_types, "the engine")
            if on_gpu:
                results = runner.call_on_gpu(arrays, self._check_sizes)
                return {name: results[name] for name in self._output_types}
            self._check_sizes(arrays)
            results = runner(arrays)
        return {name: results[name].astype(dtype, copy=False) for name, dtype in self._output_types.items()}

    def session(self) -> Session:
        """A sequence of calls, between which the inputs that the config lists under `state` stay in the runtime."""
        if not self._signature.state:
            raise ConfigError(f"{self.name} has no state to carry; deploy it with `state`, or call the engine itself")
        return Session(self, self._signature)

    def generate(
        self,
        inputs: Mapping[str, Any],
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        on_token: Callable[[np.ndarray], object] | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """The new token ids, [batch, steps], from what the model's tokenizer or processor makes.

        `settings` are those of the config's `generate`. `on_token` gets each step's tokens as soon as they are chosen.
        """
        if (model := self._signature.generation) is None:
            raise ConfigError(f"{self.name} is one forward pass; deploy it with model.task: generate")
        changes = settings if max_new_tokens is None else settings | {"max_new_tokens": max_new_tokens}
        rules, prompt = decoding.rules_of(model, changes), prompt_of(inputs, self._signature, model)
        with self.session() as stream:
            return decoding.generate(lambda call: stream(call)[LOGITS], model, prompt, rules, seed, on_token)

    @contextlib.contextmanager
    def _working(self) -> Iterator[Any]:
        runner = self._runner
        if runner is None:
            raise EnginesmithError(self._why_closed)
        self._calls.append(None)
        try:
            yield runner
        finally:
            self._last_work = time.monotonic()
            self._calls.pop()

    def _taken(self, inputs: Mapping[str, Any], names: Collection[str], taker: str) -> tuple[dict[str, Any], bool]:
        """The inputs in the engine's types, and whether any is on a GPU."""
        last = self.inputs[-1]
        if last.noise and isinstance(inputs, Mapping) and last.name not in inputs:
            inputs = {**inputs, last.name: np.random.default_rng().standard_normal(last.at({}), np.float32)}
        if not isinstance(inputs, Mapping) or inputs.keys() != set(names):
            given = listing(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
            raise ConfigError(f"{taker} takes a dictionary of {listing(names, 20)}, and got {given or 'nothing'}")
        on_gpu = [name for name, given in inputs.items() if dlpack.on_gpu(given)]
        if on_gpu and not hasattr(self._runner, "call_on_gpu"):
            raise ConfigError(
                f"input '{on_gpu[0]}' is on a GPU, and {self.name} on {self._device} takes only arrays on the host; "
                "copy it there, as with PyTorch's .cpu()"
            )
        types = self._input_types
        return {n: inputs[n] if n in on_gpu else converted(n, inputs[n], types[n]) for n in names}, bool(on_gpu)

    def _check_sizes(self, inputs: Mapping[str, Any]) -> None:
        shapes = tuple(inputs[name].shape for name in self._input_types)
        if shapes != self._accepted:
            for name, size in point_of(self._signature, inputs).items():
                if size not in self.dims[name].sizes:
                    raise ConfigError(
                        f"{name}={size} is outside this engine's dims: it was verified for {self.dims[name]}"
                    )
            self._accepted = shapes

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None and not self._inherited:
            runner.close()

    def _after_fork(self) -> None:
        """A child never frees the runner, which would wait for threads that only the parent has."""
        if self._runner is None:
            return
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._runner))
        self._inherited = True
        if self._device != "cpu" or self._calls:
            cause = "another thread was calling it" if self._device == "cpu" else f"it runs on {self._device}"
            self._runner = None
            self._why_closed = (
                f"{self.name} does not survive this process's fork, because {cause}. "
                "Load it only after forking, or start workers with 'spawn'"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _before_fork() -> None:
    """A runtime's threads spin for a moment after their work, and a lock that one holds stays shut in the child."""
    for engine in list(_ENGINES):
        time.sleep(max(engine._last_work + _SETTLING_SECONDS - time.monotonic(), 0))


def _after_fork() -> None:
    for engine in _ENGINES:
        engine._after_fork()


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def read_report(folder: Path) -> Report:
    if not (folder / "report.json").is_file():
        raise ConfigError(f"{folder} holds no report.json; give the output folder of a deploy")
    return Report.read(folder / "report.json")


def host_reports(folder: Path, report: Report) -> Iterator[tuple[Path, Report]]:
    """What `bench` added on each kind of host, less any target whose graph a later deploy has replaced."""
    graphs = {target.name: target.graph_files for target in report.targets}
    for path in sorted(folder.glob("hosts/*/report.json")):
        added = Report.read(path)
        added.targets = [
            t for t in added.targets if graphs.get(t.name) and (t.status == "failed" or t.graph_files == graphs[t.name])
        ]
        if added.model_hash == report.model_hash:
            yield path.parent, added


def check_files(folder: Path, hashes: dict[str, str]) -> None:
    for name, digest in hashes.items():
        path = folders.inside(folder, name)
        if not path.is_file() or storage.file_hash(path) != digest:
            state = "is not the file that was verified: its hash differs" if path.is_file() else "is missing"
            raise EnginesmithError(f"{path} {state}. Copy the folder again, or deploy again")


def stored_files(folder: Path, hashes: dict[str, str], main: str | None) -> storage.Files:
    """A stored graph or engine, which must be as it was."""
    check_files(folder, hashes)
    path = folders.inside(folder, str(main))
    return storage.Files(path.parent, {Path(name).name: digest for name, digest in hashes.items()}, path.name)


def load(
    folder: str | os.PathLike[str],
    target: str | None = None,
    device: str | None = None,
    *,
    allow_stand_ins: bool = False,
) -> Engine:
    """Open an engine of an output folder: `target`, or else the fastest verified one that can run on this host."""
    root = Path(folder).resolve()
    if not root.is_dir():
        raise ConfigError(f"{folder} is not a folder; give the output folder of a deploy")
    with folders.locked(root, writing=False):
        report = read_report(root)
        names = [one.name for one in report.targets]
        if target is not None and target not in names:
            raise ConfigError(f"{folder} has no target '{target}'; {suggest(target, names)}")
        refusals: dict[str, str] = {}
        for record in _candidates(root, report):
            if target not in (None, record.name):
                continue
            try:
                settings = settings_of(record)
            except EnginesmithError as error:
                refusals.setdefault(record.name, str(error))
                continue
            settings = settings.changed(device=device.lower()) if device else settings
            if reason := _refusal(record, settings, folder, allow_stand_ins):
                refusals.setdefault(record.name, reason)
                continue
            check_files(root, record.files)
            runner = open_engine(folders.inside(root, str(record.artifact)), settings, report.signature)
            return Engine(runner, report.signature.narrowed(settings.dims), record)
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in refusals.items())
    raise EnginesmithError(f"no engine in {folder} can be used here:{reasons}")


def _candidates(root: Path, report: Report) -> list[TargetReport]:
    """Best first. What was measured on this kind of processor outranks, and overrules, what was measured elsewhere."""
    reports = [*host_reports(root, report), (root, report)]
    alike = [(home, one) for home, one in reports if one.host.get("cpu") == host.cpu()]
    failed = [t for _, one in alike for t in one.targets if t.status == "failed" and t.device == "cpu"]
    overruled = {target.name for target in failed}
    near, every = (
        [t for _, one in group for t in one.targets if t.name not in overruled] for group in (alike, reports)
    )
    on_gpu = [target for target in every if target.device != "cpu" and target not in near]
    return [*ranking.by_latency(near + on_gpu), *ranking.by_latency(every), *failed, *every]


def settings_of(record: TargetReport, tuned: bool = True) -> Target:
    """A later release may have stored a backend, a precision or an option that this one does not have."""
    try:
        return Target.of(record, tuned)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, (*first["loc"], *first.get("ctx", {}).get("keys", ()))))
        raise EnginesmithError(
            f"this release cannot use {record.name}'s {key} ({first['msg'].partition(';')[0]}); upgrade Enginesmith"
        ) from error


def _refusal(record: TargetReport, settings: Target, folder: object, allow_stand_ins: bool) -> str | None:
    bench = f"run `enginesmith bench {folder}` on this host"
    if record.status == "failed":
        return f"it failed: {record.reason}"
    if record.stand_ins and not allow_stand_ins:
        kinds = " and ".join(record.stand_ins)
        return f"it was built on stand-in {kinds} and is not fit to ship; pass allow_stand_ins=True to try it"
    if settings.device_kind != settings_of(record).device_kind:
        return f"it runs on {record.device}"
    if record.status != "verified":
        return f"it has not been verified on a GPU ({record.reason}); {bench}"
    backend = backends.named(record.backend)
    able = backends.driver(settings).probe(settings) if backend.version() else backend.missing()
    if not able.run:
        return able.reason
    if able.hardware != record.hardware:
        return f"it was verified on {record.hardware}, not on {able.hardware}; {bench}"
    if able.version != record.version and "version" in backend.tied_to(settings.options):
        return f"it was built with {record.backend} {record.version}, and this host has {able.version}; {bench}"
    return None
