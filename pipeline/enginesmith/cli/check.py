"""`enginesmith check`"""

from __future__ import annotations

import gc
import json
from pathlib import Path

from enginesmith import backends
from enginesmith.cli import console
from enginesmith.config.reading import read_config
from enginesmith.config.targets import Target
from enginesmith.core.errors import ConfigError, suggest
from enginesmith.core.records import Finding
from enginesmith.jobs.run import started
from enginesmith.report import secrets


def _named(spec: str, configured: list[Target]) -> tuple[Target, str | None]:
    name, _, version = spec.strip().lower().partition("@")
    if name not in backends.names():
        raise ConfigError(f"--backend {spec}: no such backend; {suggest(name, backends.names())}")
    target = next((t for t in configured if t.backend == name), None) or Target.model_validate({"backend": name})
    return target.model_copy(update={"optional": False}), version or None


def run(
    path: Path, asked: list[str], overrides: list[str], as_json: bool, strict: bool, trials: bool, verbose: bool
) -> int:
    results: list[list[Finding]]
    if path.suffix.lower() == ".onnx":
        subjects = [_named(spec, []) for spec in asked or backends.names()]
        if not path.is_file():
            raise ConfigError(f"{path} does not exist")
        gc.disable()  # a short run that makes many objects and drops none
        from enginesmith.stages import lowering

        results = lowering.check(path, subjects, True, trials)
        gc.freeze()  # or the interpreter walks them all as it exits
    else:
        config = read_config(path, overrides)
        required_first = sorted(config.targets, key=lambda target: target.optional)
        subjects = [_named(spec, config.targets) for spec in asked] or [(target, None) for target in required_first]
        subjects = list(
            {(t.backend, version, str(t.options)): (t, version) for t, version in reversed(subjects)}.values()
        )[::-1]

        from enginesmith.stages import graphs, model

        with started(console.LiveProgress(verbose), config.name, config.timeout) as work:
            exported = model.exported(work, config)
            job = graphs.Check(exported.files, subjects, config.rewrites, trials, exported.result.signature)
            results = work.do(job, "check").result

    findings = list({finding.model_dump_json(): finding for group in results for finding in group}.values())
    if as_json:
        print(json.dumps({"findings": [secrets.cleaned(finding).model_dump() for finding in findings]}, indent=1))
    else:
        console.show_findings(findings)
        for name in dict.fromkeys(target.backend for target, _ in subjects):
            if not any(finding.backend == name for finding in findings):
                console.say(f"{name}: no gaps", "green")
    required = (group for (target, _), group in zip(subjects, results) if not target.optional)
    blocked = any(finding.resolution == "unresolved" for group in required for finding in group)
    return int(blocked or (strict and bool(findings)))
