"""Jobs' keys, and which jobs run side by side."""

import dataclasses
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from enginesmith.core.storage import Files
from enginesmith.jobs.job import Job
from enginesmith.jobs.run import Run
from enginesmith.jobs.scheduler import Scheduler
from enginesmith.stages.earlier import Refit
from enginesmith.stages.engines import Build
from enginesmith.stages.model import Export, Refill, Wrap
from pydantic import BaseModel

from tests.compiler.test_precision import CLASSIFIER, IMAGES, calibration, labelled


def changed(value):
    """Another value of the same kind, which differs as deep inside as can be."""
    if isinstance(value, Files):
        return dataclasses.replace(value, hashes=dict.fromkeys(value.hashes, "other") or {"a": "b"})
    if isinstance(value, BaseModel):
        name = list(vars(value))[-1]
        return value.model_copy(update={name: changed(getattr(value, name))})
    if dataclasses.is_dataclass(value):
        name = list(vars(value))[-1]
        return dataclasses.replace(value, **{name: changed(getattr(value, name))})
    if isinstance(value, list | tuple) and value:
        return (*value[:-1], changed(value[-1]))
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int | float) else f"other {value}"


def kinds(base=Job):
    """Those that no other extends."""
    return {leaf for kind in base.__subclasses__() for leaf in kinds(kind) or [kind]}


def test_each_field_of_each_cached_job_is_in_its_key(project, monkeypatch):
    jobs, do = {}, Run.do
    monkeypatch.setattr(Run, "do", lambda run, job, *args: do(run, jobs.setdefault(id(job), job), *args))
    project.model(CLASSIFIER)
    targets = [{"backend": "openvino", "tune": 0.01, "dims": {"batch": {"min": 4, "max": 4}}}]
    targets += [{"backend": "tensorrt", "precision": "int8", "optional": True, "gpu": "none-such"}]
    assert project.deploy(targets=targets, data=calibration(project, 3, 6, 6), **IMAGES).status == "passed"
    examples = {type(job): job for one in jobs.values() for job in (one, one.base()) if job}
    built = examples[Build]
    examples[Refit] = Refit(built.graph, built.graph, built.graph, built.setup, built.host)
    examples[Refill] = Refill(examples[Export].blueprint, built.graph, "plain", [], False, None)
    examples[Wrap] = Wrap(
        examples[Export].blueprint, built.signature, "weights", built.graph, None, False, {"route": "plain"}
    )
    uncached = {"Check", "Describe", "Explain", "Fit", "OnGpu", "Race", "Time", "TimeEager", "TimeFile", "Trtexec"}
    assert {kind.__name__ for kind in kinds() - examples.keys()} <= uncached | {"Blame"}
    for job in examples.values():
        for name, value in vars(job).items():
            assert dataclasses.replace(job, **{name: changed(value)}).key(str) != job.key(str), (type(job), name)


def test_an_edit_redoes_only_what_it_touches_and_the_order_of_work_changes_no_file(project, monkeypatch):
    project.model(CLASSIFIER)
    targets = [{"backend": "openvino"}, {"backend": "onnxruntime", "precision": "int8"}]
    keys = {"targets": targets, "data": calibration(project, 3, 6, 6) | labelled(project), **IMAGES}
    keys["accuracy"] = {"max_drop": 0.05}

    def redone():
        assert project.deploy(**keys).status == "passed"
        return project.rebuilt()

    monkeypatch.setenv("ENGINESMITH_JOBS", "4")
    redone()
    log, first = (project.out / "deploy.log").read_text(), project.result.report
    assert (log.count("(Export)"), log.count("(SpeedUp)")) == (1, 2)  # FP32 and INT8 get different passes
    monkeypatch.setenv("ENGINESMITH_JOBS", "1")
    again = project.deploy(force=True, **keys)
    assert [(t.files, t.graph_files) for t in again.targets] == [(t.files, t.graph_files) for t in first.targets]

    targets.append({"name": "new", "backend": "onnxruntime"})
    assert redone() == {"new: speed passes", "new: verify"}
    targets[2]["dims"] = {"batch": {"min": 4, "max": 5}}
    assert {step.partition(":")[0] for step in redone()} == {"new"}
    targets.pop()
    labelled(project, 150)
    assert redone() == {"evaluation data", "openvino-fp32: verify", "onnxruntime-int8: verify"}
    keys["accuracy"]["max_drop"] = 0.06
    assert redone() == {"openvino-fp32: verify", "onnxruntime-int8: int8 graph", "onnxruntime-int8: verify"}
    targets[0]["max_latency_ms"] = 50
    assert not redone() and "max_latency_ms could not be applied" in project.result.report.warnings[-1]


def test_the_model_is_built_once(project):
    project.model("def Model():\n    print('building')\n    return nn.Sequential(nn.Linear(6, 8))")
    np.savez(project.folder / "e.npz", x=np.ones((9, 6), np.float32))
    report = project.deploy(precision="int8", data=calibration(project, 6) | {"evaluation": {"npz": "e.npz"}})
    assert report.status == "passed" and Path(project.out / "deploy.log").read_text().count("building") == 1


@pytest.mark.parametrize(("memory", "most"), [(1, 3), (0.4, 2), (float("inf"), 1)], ids=["cores", "memory", "alone"])
def test_jobs_run_side_by_side_within_cores_and_memory(monkeypatch, memory, most):
    monkeypatch.setenv("ENGINESMITH_JOBS", "3")
    scheduler, inside, release = Scheduler(), [], threading.Event()
    size = memory * scheduler._room if memory < 1 else memory

    def job():
        with scheduler.turn(0, size):
            inside.append(None)
            release.wait()

    threads = [threading.Thread(target=job) for _ in range(5)]
    for thread in threads:
        thread.start()
    while len(inside) < most or len(inside) + len(scheduler._waiting) < 5:
        time.sleep(0.01)
    admitted = len(inside)
    release.set()
    for thread in threads:
        thread.join()
    assert (admitted, len(inside)) == (most, 5)


def test_searches_get_equal_shares_of_the_cores_and_timed_work_gets_all(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(7)))
    scheduler = Scheduler()
    with scheduler.turn(0, 1) as cores:
        assert cores == []
    scheduler.shares = 3
    with scheduler.turn(0, 1) as first, scheduler.turn(0, 1) as second, scheduler.turn(0, 1) as third:
        assert [first, second, third] == [[0, 1], [2, 3], [4, 5]]
    with scheduler.turn(0) as cores:
        assert cores == []
