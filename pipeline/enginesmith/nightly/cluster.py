"""A Ray cluster: which nodes can take a target, and jobs on them. Only this file imports Ray."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from enginesmith.core import host
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, listing
from enginesmith.core.targets import Setup
from enginesmith.cuda import is_of_type
from enginesmith.nightly.plan import Ray

_TYPE = "accelerator_type:"  # Ray gives a node this resource for its cards
_PATIENCE = 60  # seconds that a job waits once the last node that could run it has gone


@dataclass(frozen=True)
class Kind:
    """The nodes with one resource, and what a job asks for to have its processor alone."""

    resource: str
    amount: float
    gpus: int = 0


@contextlib.contextmanager
def connected(settings: Ray) -> Iterator[Cluster]:
    try:
        import ray
    except ImportError as error:
        raise ConfigError(f"a plan with `ray` needs the ray extra: {host.install_command('ray')}") from error
    try:
        if settings.address != "auto":  # Ray itself would retry for many minutes
            name, _, port = settings.address.rpartition("/")[2].rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
        ray.init(settings.address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise EnginesmithError(
            f"no Ray cluster answers at {settings.address} ({brief(error, 160)}); start it, or correct ray.address"
        ) from error
    try:
        yield Cluster(ray, settings)
    finally:
        ray.shutdown()


class Cluster:
    def __init__(self, ray: Any, settings: Ray) -> None:
        self._ray, self._settings = ray, settings

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def kind_for(self, target: Setup) -> Kind | None:
        """None for a target that stays on this host."""
        nodes = self._nodes()
        if target.device_kind == "cuda":
            types = sorted({name.removeprefix(_TYPE) for node in nodes for name in node if name.startswith(_TYPE)})
            fitting = sorted((kind for kind in types if not target.gpu or is_of_type(kind, target.gpu)), key=len)
            if not fitting and target.gpu:
                raise EnginesmithError(
                    f"no node of the cluster has a GPU of type {target.gpu}; it has {listing(types, 20) or 'no GPU'}"
                )
            resource = _TYPE + fitting[0] if fitting else None
        else:
            resource = self._settings.cpu_resource if target.device_kind == "cpu" else None
        if resource is None:
            return None
        holders = [node for node in nodes if resource in node]
        if not holders:
            raise EnginesmithError(f"no node of the Ray cluster has the resource {resource}; correct ray.cpu_resource")
        if resource.startswith(_TYPE) and all(node.get("GPU") for node in holders):
            return Kind(resource, 0.001, gpus=1)
        return Kind(resource, min(node[resource] for node in holders))

    def call(self, kind: Kind, deadline: float, function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
        """The function's result and its node's id. `deadline` is on the monotonic clock."""
        ray, seen = self._ray, time.monotonic()
        needs = {"num_cpus": 0, "num_gpus": kind.gpus, "resources": {kind.resource: kind.amount}}
        reference = ray.remote(**needs, max_retries=self._settings.retries)(_answer).remote(function, *args)
        while not ray.wait([reference], timeout=1)[0]:
            now = time.monotonic()
            seen = now if any(kind.resource in node for node in self._nodes()) else seen
            if (late := now > deadline) or now - seen > _PATIENCE:
                ray.cancel(reference, force=True)
                raise EnginesmithError(
                    "the node gave no answer within the plan's job_timeout"
                    if late
                    else f"the last node with {kind.resource} has left the Ray cluster"
                )
        try:
            result, node = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise EnginesmithError(
                f"the node failed ({brief(error.cause, 200)}); it needs this release of Enginesmith and the runtime"
            ) from error
        except ray.exceptions.RayError as error:
            tries = self._settings.retries + 1
            raise EnginesmithError(f"the Ray worker was lost {tries} times: {brief(error, 200)}") from error
        if isinstance(result, EnginesmithError):
            raise result
        return result, node


def _answer(function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
    import ray

    node = ray.get_runtime_context().get_node_id()
    try:
        return function(*args), node
    except EnginesmithError as error:
        return error, node
