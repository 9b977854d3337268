"""The plan of a night."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from enginesmith.core.fields import Location, OrOne, Section, misfit

Share = Annotated[float, Field(ge=0)]


class Gates(Section):
    max_slowdown: Share = 0.10
    """Of latency, timed in turns against the promoted engine and against the accepted baseline."""
    max_size_growth: Share = 0.10
    """Of the artifact's size."""
    max_accuracy_drop: Share = 0.01
    """Of the task metric, absolute."""
    max_error_growth: Annotated[float, Field(ge=1)] = 3
    """A factor on the error against PyTorch. An error under a tenth of its limit always passes."""
    race_seconds: PositiveFloat = 3
    """For how long the engines are timed in turns."""


class Ray(Section):
    address: Annotated[str, Field(pattern=r"^(auto|(ray://)?\S+:\d{1,5})$")]
    """The head's HOST:PORT, ray://HOST:PORT from a host outside the cluster, or auto."""
    cpu_resource: str | None = None
    """CPU targets go to the nodes with this custom resource (default: they stay on this host)."""
    retries: NonNegativeInt = 2
    """How often a job is started again after its worker is lost."""


class Plan(Section):
    configs: Annotated[list[Path], OrOne, Field(min_length=1)]
    """Config files, with wildcards."""
    store: Location = Field(default=Path("nightly"), validate_default=True)
    """Where the history and the promoted engines are kept."""
    gates: Gates = Field(default_factory=Gates)
    job_timeout: PositiveFloat = 14400
    """Seconds for one config."""
    keep_nights: PositiveInt = 7
    """Nights whose output folders are kept. Promoted engines, baselines and the history always are."""
    ray: Ray | None = None
    """Send each GPU target to a node of this cluster."""

    @field_validator("configs")
    @classmethod
    def _expanded(cls, patterns: list[Path], info: ValidationInfo) -> Any:
        folder, found = (info.context or {}).get("folder", Path()), list[Path]()
        for index, pattern in enumerate(patterns):
            literal = (folder / pattern).is_file()
            matches = [str(pattern)] if literal else sorted(glob.glob(str(pattern), root_dir=folder, recursive=True))
            if not matches:
                raise misfit(f"no file matches {folder / pattern}; paths are relative to the plan", index)
            found += [(folder / match).resolve() for match in matches]
        return list(dict.fromkeys(found))
