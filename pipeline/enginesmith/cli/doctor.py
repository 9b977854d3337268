"""`enginesmith doctor`"""

from __future__ import annotations

from enginesmith import backends
from enginesmith.backends import mismatches
from enginesmith.backends.stack import Stack, install_command
from enginesmith.cli import console
from enginesmith.core import host, storage
from enginesmith.core.errors import EnginesmithError
from enginesmith.jobs.run import Progress, started
from enginesmith.stages import engines


def run() -> None:
    cpu, versions, rows = host.cpu(), host.versions(), []
    with started(Progress(), "doctor", timeout=120) as work:
        for backend, device in ((name, device) for name in backends.names() for device in backends.named(name).devices):
            try:
                able = engines.capability(work, backends.named(backend).setup().changed(device=device))
            except EnginesmithError as error:  # a library that crashes must not hide the mismatch behind it
                able = backends.Capability(reason=str(error))
            answers = ["yes" if can else "no" for can in (able.build, able.run)]
            rows.append([backend, device, able.version or "", *answers, able.reason or able.hardware or ""])
    console.table(("backend", "device", "version", "builds", "runs", "why not, or on what"), rows)
    features = " ".join(cpu["features"]) or "no wide vector instructions"
    console.say(f"\nCPU: {cpu['name']}, {cpu['cores']} cores, {features}")
    if not host.has_int8_instructions():
        console.say("It has no VNNI, so INT8 gains little speed here.")
    if "avx512_bf16" in cpu["features"]:
        console.say("It has BF16. FP32 targets stay in FP32 unless options.inference_precision asks for bf16.")
    for package, use in (("torch", "PyTorch models"), ("transformers", "hf: sources")):
        lack = f"No {package}, which {use} need: {install_command(package)}"
        console.say(f"{package} {versions[package]}" if package in versions else lack)
    console.say(f"Cache: {storage.cache_root()}")
    show_stack(Stack.here(libraries=True))  # last, since it starts CUDA


def show_stack(stack: Stack) -> None:
    if stack.driver:
        console.say("NVIDIA driver: CUDA {}.{}".format(*stack.driver))
    for name, capability in stack.cards.items():
        console.say("GPU: {}, compute capability {}.{}".format(name, *capability))
    found = mismatches.diagnose(stack)
    for one in found:
        console.say(f"\nMismatch: {one.cause}.", "red" if one.stops else "yellow")
        console.say(f"  {one.mend}")
    if not found:
        console.say("The driver, the wheels and the cards fit each other." if stack.driver else "No NVIDIA driver.")
