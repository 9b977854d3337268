"""What every source gives."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from enginesmith.config.schema import Blueprint, Input, Preprocess
from enginesmith.core import formulas
from enginesmith.core.errors import ConfigError, EnginesmithError, brief, suggest
from enginesmith.core.records import Signature, TensorSpec
from enginesmith.core.samples import Arrays
from enginesmith.core.targets import Dim

DEFAULT_BATCH = Dim(min=1, max=8)
NOISE, _NOISE_VALUES = "noise", 1 << 18
# By the class of an exception in the chain, the most telling first. urllib, httpx and huggingface_hub raise these.
_HUB_CAUSES = {
    "OfflineModeIsEnabled": "the files are not in the cache, and HF_HUB_OFFLINE forbids a download",
    "GatedRepoError": "the model is gated, so it needs access granted and HF_TOKEN set",
    "RepositoryNotFoundError": "the hub has no such model, or it is private and needs HF_TOKEN",
    "RevisionNotFoundError": "the model has no such revision",
    "SSLError": "no secure connection to the hub could be made; check the proxy and its certificates",
    "gaierror|ConnectionError|ConnectError|ProxyError|TimeoutError|TimeoutException": (
        "the hub cannot be reached from this host; check the network and any proxy"
    ),
    "LocalEntryNotFoundError": "the files are not in the cache, and the hub is out of reach or HF_HUB_OFFLINE is set",
}


@dataclass
class Preprocessor:
    """Turns a batch of PIL images or of texts into inputs."""

    takes: str
    convert: Callable[[list[Any], Signature], Arrays]
    description: dict[str, Any]
    recipe: Preprocess | None = None
    """The same in the config's keys, where they can say it. `wrap.before: image` needs that."""
    companion: Any = None
    """The tokenizer or image processor of transformers that does the work, for the output folder to keep."""
    prompt: str = ""
    lower_case: bool = False
    """The prompt goes before a text, and then both may be put in lower case."""


@dataclass
class Source:
    module: Any = None
    inputs: dict[str, Input] = field(default_factory=dict)
    """As far as the model itself tells them."""
    dims: dict[str, Dim] = field(default_factory=dict)
    call_args: dict[str, Any] = field(default_factory=dict)
    entry: Any = None
    """What is called in place of the module."""
    preprocessor: Preprocessor | None = None
    classes: list[str] = field(default_factory=list)
    """The name of each class, by its number."""
    random_weights: bool = False
    stand_in: str | None = None
    """Why the real weights could not be had."""
    warnings: list[str] = field(default_factory=list)

    def signature(self, config: Blueprint) -> Signature:
        """The config's inputs, with what it leaves out taken from the model."""
        inputs = config.inputs or self.inputs
        if not inputs:
            raise ConfigError(
                "inputs: this model does not tell its inputs; give each parameter of forward(), such as "
                "inputs: {x: {shape: [batch, 3, 224, 224]}}"
            )
        specs = []
        for name, given in inputs.items():
            found = self.inputs.get(name, given)
            dtype = given.dtype if "dtype" in given.model_fields_set else found.dtype
            bounds = given.range or (found.range if found.dtype == dtype else None)
            specs.append(TensorSpec(name=name, dtype=dtype, shape=given.shape, range=bounds))
        named = dict.fromkeys(size for spec in specs for size in formulas.names(*spec.shape))
        for name in config.dims.keys() - named.keys():
            raise ConfigError(f"dims.{name}: no input has this size; {suggest(name, named)}")
        dims = config.dims | {name: self.dims.get(name) for name in named if name not in config.dims}
        for name in (name for name, dim in dims.items() if dim is None):
            raise ConfigError(
                f"dims: the model's size '{name}' needs a range; add dims: {{{name}: {{min: 1, max: 8}}}}"
            )
        if wrong := formulas.misfit({spec.name: spec.shape for spec in specs}, dims):  # type: ignore[arg-type]
            raise ConfigError("inputs.{}.shape: {}".format(*wrong))
        if count := config.model.noise:
            if NOISE in inputs:
                raise ConfigError(f"inputs.{NOISE}: model.noise adds an input of that name; rename or remove this one")
            shape: list[int | str] = [_NOISE_VALUES if count is True else count]
            specs.append(TensorSpec(name=NOISE, dtype="float32", shape=shape, range=(-6, 6), noise=True))
        state = {name: getattr(one, "from") for name, one in config.state.items()}
        return Signature.model_validate({"inputs": specs, "dims": dims, "state": state})


def from_hub(config: Blueprint, create: Callable[[bool], Any]) -> Source:
    """`create(pretrained)`, going on with random weights where the config allows stand-ins."""
    model = config.model
    if not model.pretrained or model.checkpoint:
        return Source(create(False), random_weights=True)
    try:
        return Source(create(True))
    except EnginesmithError:
        raise
    except Exception as error:  # each hub client has its own kinds
        module = create(False)  # if this fails too, the weights were not the trouble
        why = f"the trained weights of {model.source} cannot be had ({hub_cause(error)})"
        if not config.stand_ins:
            advice = "Put that right, give model.checkpoint, or set stand_ins: true for a trial run on random weights"
            raise EnginesmithError(f"{why}. {advice}") from error
        return Source(module, random_weights=True, stand_in=why)


def hub_cause(error: BaseException) -> str:
    """Hub clients wrap the cause in several exceptions and paragraphs of advice."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    known = (text for names, text in _HUB_CAUSES.items() if kinds & set(names.split("|")))
    return next(known, None) or re.split(r"(?<=\.) (?=[A-Z])", brief(error, 2000))[0].rstrip(".")


def normalised_range(mean: Any, std: Any) -> tuple[float, float]:
    """The values that pixels from 0 to 1 take."""
    ends = [(pixel - m) / s for m, s in zip(mean, std) for pixel in (0, 1)]
    return round(min(ends) - 0.005, 2), round(max(ends) + 0.005, 2)
