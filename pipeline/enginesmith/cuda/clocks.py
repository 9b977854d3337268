"""A card's driver, clocks and memory, from NVML."""

from __future__ import annotations

from typing import Any


def readings(bus: str) -> dict[str, Any]:
    """Empty where NVML is absent or refuses: a benchmark is still worth having without them."""
    try:
        import pynvml as nvml
    except ImportError:
        return {}
    try:
        nvml.nvmlInit()
        try:
            card = nvml.nvmlDeviceGetHandleByPciBusId(bus)  # NVML's indices are not CUDA's
            return {
                "driver": nvml.nvmlSystemGetDriverVersion(),
                "sm_clock_mhz": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
                "memory_clock_mhz": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM),
                "gpu_memory_used_bytes": nvml.nvmlDeviceGetMemoryInfo(card).used,
            }
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return {}
