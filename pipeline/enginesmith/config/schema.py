"""The config of one model. Attribute docstrings feed the JSON Schema and the docs' reference."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from enginesmith import backends
from enginesmith.config import memory
from enginesmith.config.steps import SIDES, After, word_or_code
from enginesmith.config.steps import Preprocess as Preprocess
from enginesmith.config.targets import Target
from enginesmith.core import formulas
from enginesmith.core.errors import suggest
from enginesmith.core.fields import (
    Code,
    DType,
    Existing,
    Location,
    Name,
    OrOne,
    Section,
    Text,
    code_reference,
    existing,
    is_stored,
    misfit,
    one_of,
)
from enginesmith.core.precisions import PRECISIONS
from enginesmith.core.targets import Dim

HUBS = ("timm", "torchvision", "hf")
FILE_KINDS = {".onnx": "onnx", ".pt2": "pt2"} | dict.fromkeys((".pt", ".pth", ".ts", ".jit", ".torchscript"), "script")
MAX_SAMPLE_BYTES = 2**31
METRICS = ("top1", "map", "map50", "miou")

Route = Literal["plain", "repaired", "legacy", "padded"]


def source_kind(source: str) -> str:
    prefix = source.partition(":")[0]
    return prefix if prefix in HUBS and ":" in source else FILE_KINDS.get(Path(source).suffix.lower(), "factory")


class Model(Section):
    source: str
    """timm:NAME, torchvision:NAME, hf:ID, file.py:factory, package.module:factory, x.onnx, x.pt2 or x.pt."""
    task: Annotated[str, one_of(("generate",))] | None = None
    """generate: deploy a Hugging Face model with its key-value cache, for `engine.generate`."""
    pretrained: bool = True
    """For hub sources. false gives seeded random weights."""
    args: dict[str, Any] = {}
    """Keyword arguments of the factory. One that takes a single `argparse.Namespace` gets them in that."""
    call_args: dict[str, Any] = {}
    """Constant keyword arguments of `forward`."""
    method: str | None = None
    """A submodule or method to deploy in place of `forward`, such as `backbone` or `forward_features`."""
    until: str | None = None
    """Stop `forward` after this submodule and deploy its result, such as a detector's `head`."""
    noise: StrictBool | Annotated[int, Field(gt=0, le=MAX_SAMPLE_BYTES // 4)] = False
    """Take the random numbers that the model draws from an input called `noise`: true (262,144 of them) or a count."""
    checkpoint: Location | None = None
    """Weights to load strictly: safetensors, or a plain, nested or Lightning file."""
    checkpoint_key: Text | None = None
    """Which set of weights in the checkpoint, such as `ema`."""
    checkpoint_ignore: Annotated[list[str], OrOne] = []
    """Keys of the checkpoint (with wildcards) that only training used."""
    trust_checkpoint: bool = False
    """Unpickle a checkpoint that holds objects other than tensors, NumPy values and paths. That runs its code."""
    python_path: Annotated[list[Existing], OrOne] = []
    """Folders put first on the import path."""

    @field_validator("source")
    @classmethod
    def _located(cls, source: str, info: ValidationInfo) -> str:
        prefix, _, rest = source.strip().partition(":")
        if prefix.lower() in HUBS and rest.strip():
            rest = rest.strip()
            folder = (info.context or {}).get("folder", Path()) / rest
            return f"{prefix.lower()}:{folder.resolve() if prefix.lower() == 'hf' and folder.is_dir() else rest}"
        if source_kind(source) in FILE_KINDS.values():
            return str(existing(Path(source), info))
        if not rest.strip():
            raise misfit(
                f"'{source}' is no source; write timm:NAME, torchvision:NAME, hf:ID, file.py:factory or x.onnx"
            )
        return code_reference(source, info)

    @property
    def kind(self) -> str:
        return source_kind(self.source)


def _axis(size: Any) -> Any:
    if isinstance(size, str) and formulas.is_valid(size := size.strip()):
        size = "".join(size.split())
        if formulas.names(size):
            return size
        size = formulas.value(size, {})
    size = int(size) if isinstance(size, str) and size.isdecimal() else size
    if not (type(size) is int and size > 0):
        raise misfit(
            f"{size!r} is no size; give a positive number, a name from `dims` for a dynamic one, or a formula of "
            f"up to {formulas.LONGEST} characters such as height/2, 4*rows or length+1"
        )
    return size


class Input(Section):
    shape: list[Annotated[int | str, BeforeValidator(_axis)]]
    """Numbers, names from `dims`, and formulas such as `height/2` (rounded down), `4*rows` or `length+1`."""
    dtype: Annotated[DType, one_of(DType)] = "float32"
    """The element type."""
    range: tuple[int | float, int | float] | None = None
    """Inclusive bounds of samples (default: -1 to 1 for floats, 0 to 255 for uint8, a table's rows, else 0 to 1)."""

    @model_validator(mode="after")
    def _range_fits(self) -> Self:
        low, high = self.range or (0, 0)
        if low > high:
            raise misfit("the lower bound comes first", "range")
        if "int" in self.dtype:
            bits = int(re.sub(r"\D", "", self.dtype))
            least = 0 if self.dtype.startswith("u") else -(2 ** (bits - 1))
            if low < least or high >= least + 2**bits or low % 1 or high % 1:
                raise misfit(f"must be whole numbers that fit {self.dtype}", "range")
        return self


class Wrap(Section):
    before: Annotated[str, word_or_code("image")] | None = None
    """image: the engine takes uint8 frames and applies `data.preprocess`. Or a file.py:function on torch tensors."""
    inputs: dict[str, Input] = {}
    """What a `before` function takes (default: as `inputs`, or `image` if `dims` has an unused height and width)."""
    after: After | Code | None = None
    """One of the steps below, or a file.py:function on the model's result."""

    @field_validator("after", mode="wrap")
    @classmethod
    def _step_or_code(cls, given: Any, handler: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str) and ":" in given:
            return code_reference(given, info)
        return After.model_validate({given: True} if isinstance(given, str) else given, context=info.context)

    @property
    def step(self) -> After | None:
        return self.after if isinstance(self.after, After) else None

    @property
    def built_in(self) -> bool:
        return self.before == "image" or self.step is not None

    @property
    def decodes(self) -> bool:
        """With a function of the user's."""
        return bool(self.step and self.step.detections and self.step.detections.is_users)

    @property
    def functions(self) -> bool:
        return self.before not in (None, "image") or isinstance(self.after, str) or self.decodes


class Export(Section):
    opset: Annotated[int, Field(ge=17, le=24)] = 20
    """The ONNX opset, 17 to 24."""
    routes: Annotated[list[Annotated[Route, one_of(Route)]], OrOne] = []
    """The export routes to try, in order (default: all that can help)."""
    external_data: bool = False
    """Keep weights in a side file at any size. Over 1 GiB they always are."""


class DataSet(Section):
    images: Location | None = None
    """A folder of photographs."""
    npz: Location | None = None
    """A file, or a folder of files, with one array for each input."""
    texts: Location | None = None
    """A file with one text on each line."""
    factory: Code | None = None
    """A function that yields dictionaries of inputs, or (inputs, labels) pairs."""
    labels: Location | None = None
    """CSV rows of file,label, COCO JSON, or a folder of YOLO text files or of masks (default: class folders)."""
    limit: PositiveInt | None = None
    """Use at most this many samples."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.images, self.npz, self.texts, self.factory)) != 1:
            raise misfit("give exactly one of images, npz, texts and factory")
        return self

    @property
    def paths(self) -> dict[str, Path]:
        return {key: path for key in ("images", "npz", "texts", "labels") if (path := getattr(self, key))}

    @property
    def absent(self) -> list[str]:
        return [key for key, path in self.paths.items() if not path.exists()]


class Data(Section):
    calibration: DataSet | None = None
    """Samples that lower precisions are fitted to. INT8 and FP8 need them."""
    evaluation: DataSet | None = None
    """Samples that judge the finished engines."""
    preprocess: Preprocess | None = None
    """How photographs and texts become inputs (default: the hub model's own way)."""
    classes: list[Text] | Existing | None = None
    """The names of the model's classes, as a list or a file with one on each line (default: the hub model's)."""


class Accuracy(Section):
    max_drop: Annotated[float, Field(ge=0)] = 0.01
    """How far the task metric may fall, absolute."""
    metric: Annotated[str, word_or_code(*METRICS)] | None = None
    """top1, map, map50, miou, or a function (outputs, labels) that scores one batch (default: by `wrap.after`)."""
    max_error: PositiveFloat | dict[str, PositiveFloat] | None = None
    """Replaces the limit on error, for all outputs or by name."""
    search_seconds: Annotated[float, Field(ge=0)] = 600
    """How long the search for an accurate graph in a lower precision may go on."""


class Benchmark(Section):
    seconds: PositiveFloat | None = None
    """The least time for each measurement (default: from 0.3 to 3, until the median is steady to 1%)."""
    iterations: PositiveInt = 10
    """The least number of calls for each measurement."""
    warmup_seconds: Annotated[float, Field(ge=0)] = 0.2
    """Untimed calls before each measurement."""
    batches: Annotated[list[PositiveInt], OrOne] = []
    """Batch sizes to sweep (default: the smallest, `opt` and the largest)."""
    concurrency: bool = True
    """Also measure throughput with several calls in flight."""
    pytorch: bool = True
    """Also time eager PyTorch."""


def _default_targets() -> list[Target]:
    return [Target.model_validate(one) for one in backends.DEFAULT_TARGETS]


class Blueprint(Section):
    """The keys that say which model it is and how it is called."""

    model: Model
    inputs: dict[str, Input] = {}
    """By `forward`'s parameters, with `pair.left` for a key and `levels.0` for an item (default: from the source)."""
    outputs: dict[str, str] = {}
    """Selects and renames outputs (default: all)."""
    dims: dict[str, Dim] = {}
    """The range of each named size."""
    wrap: Wrap = Field(default_factory=Wrap)
    """Steps before and after the model, inside the engine."""
    data: Data = Field(default_factory=Data)
    state: dict[str, memory.State] = {}
    """The inputs that `engine.session()` carries from call to call. Each starts as zeros."""
    generate: memory.Generate | None = None
    """With `model.task: generate`. A key that is not given follows the model's own generation config."""
    stand_ins: bool = False
    """Go on with random weights or synthetic data where the real ones can't be had."""


class Config(Blueprint):
    name: Name = "model"
    """Names the output folder (default: the file's stem)."""
    export: Export = Field(default_factory=Export)
    accuracy: Accuracy = Field(default_factory=Accuracy)
    rewrites: bool | list[Code] = True
    """false reports gaps and stops before the build. A list of file.py:name adds your own rewrites."""
    speed_passes: bool = True
    """Apply the exact rewrites that only make engines faster."""
    tune: StrictBool | PositiveFloat = False
    """Time each target's alternative graphs and runtime options, and keep the best: true (30 s) or seconds."""
    targets: Annotated[list[Target], Field(min_length=1)] = Field(default_factory=_default_targets)
    """Default: OpenVINO FP32, and TensorRT FP16 as optional."""
    benchmark: Benchmark | None = Field(default_factory=Benchmark)
    """false, true or a mapping."""
    timeout: PositiveFloat = 7200
    """Seconds that one worker process may take."""

    @property
    def blueprint(self) -> Blueprint:
        """Of `data`, it keeps only what becomes part of the engine."""
        data = Data.model_construct(preprocess=self.data.preprocess if self.wrap.before == "image" else None)
        fields: dict[str, Any] = {name: getattr(self, name) for name in Blueprint.model_fields} | {"data": data}
        return Blueprint.model_construct(**fields)

    @field_validator("benchmark", mode="before")
    @classmethod
    def _switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @field_validator("rewrites", mode="plain")
    @classmethod
    def _rewrites(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, bool):
            return given
        return [code_reference(str(text), info) for text in (given if isinstance(given, list) else [given])] or True

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._check_sizes()
        self._check_targets()
        self._check_wrap()
        memory.check(self)
        if len(set(self.outputs.values())) < len(self.outputs) or set(self.outputs.values()) & set(self.inputs):
            raise misfit("each output needs a name of its own, unlike any input's", "outputs")
        if both := self.inputs.keys() & self.model.call_args.keys():
            raise misfit("is also in `inputs`; keep one", "model", "call_args", both.pop())
        if not self.stand_ins and not is_stored(info):
            self._check_files()
        return self

    def _check_sizes(self) -> None:
        for name, spec in self.inputs.items() if self.wrap.before != "image" else ():
            for size in formulas.names(*spec.shape):
                if size not in self.dims:
                    hint = suggest(size, self.dims) if self.dims else f"add dims: {{{size}: {{min: 1, max: 8}}}}"
                    raise misfit(f"the size '{size}' has no range in `dims`; {hint}", "inputs", name, "shape")
            elements = math.prod(formulas.ends(size, self.dims)[1] for size in spec.shape)
            if elements * max(int(re.sub(r"\D", "", spec.dtype) or 8) // 8, 1) > MAX_SAMPLE_BYTES:
                raise misfit("its largest sample is over the limit of 2 GiB; lower `dims`", "inputs", name, "shape")
        shapes = {name: spec.shape for name, spec in self.inputs.items()}
        if not self.wrap.before and (wrong := formulas.misfit(shapes, self.dims)):
            raise misfit(wrong[1], "inputs", wrong[0], "shape")
        frames = math.prod(self.dims[size].max for size in ("batch", *SIDES) if size in self.dims)
        if self.wrap.before == "image" and 3 * 4 * frames > MAX_SAMPLE_BYTES:
            raise misfit("the largest batch of frames is over the limit of 2 GiB as floats; lower these", "dims")
        used = {size for spec in self.inputs.values() for size in formulas.names(*spec.shape)}
        for name in self.dims if self.inputs else ():
            if name not in used and not self.wrap.before:
                raise misfit("no input's shape has this size; use it in one, or remove it", "dims", name)

    def _check_wrap(self) -> None:
        if self.wrap.inputs and self.wrap.before in (None, "image"):
            raise misfit("describes what a `before` function takes, and there is none; remove it", "wrap", "inputs")
        if self.wrap.functions and self.model.kind == "onnx":
            raise misfit("your own functions need a PyTorch model; an ONNX file takes the built-in steps", "wrap")
        if self.outputs and self.wrap.decodes:
            raise misfit("the `decode` function gets the model's whole result; remove `outputs`", "outputs")

    def _check_targets(self) -> None:
        names = set()
        for index, target in enumerate(self.targets):
            if target.name.lower() in names:
                raise misfit(f"a second target is called '{target.name}'; give it another `name`", "targets", index)
            names.add(target.name.lower())
            target.tune = self.tune if target.tune is None else target.tune
            known = (self.inputs and not self.wrap.before) or self.dims.keys() >= target.dims.keys()
            if known and (why := dims_misfit(target, self.dims)):
                raise misfit(why, "targets", index, "dims")
            if PRECISIONS[target.precision].calibrated and not self.data.calibration and not self.stand_ins:
                raise misfit(
                    f"{target.precision.upper()} needs samples: add data.calibration", "targets", index, "precision"
                )

    def _check_files(self) -> None:
        advice = "does not exist; correct the path, or set stand_ins: true for a trial run"
        if self.model.checkpoint and not self.model.checkpoint.is_file():
            raise misfit(f"{self.model.checkpoint} {advice}", "model", "checkpoint")
        for role in ("calibration", "evaluation"):
            for key in dataset.absent if (dataset := getattr(self.data, role)) else ():
                raise misfit(f"{dataset.paths[key]} {advice}", "data", role, key)


def dims_misfit(target: Target, dims: dict[str, Dim]) -> str | None:
    """Why a target's sizes do not lie within the model's."""
    for name, own in target.dims.items():
        if name not in dims:
            return f"the model has no size '{name}'; {suggest(name, dims)}"
        own.multiple_of = math.lcm(own.multiple_of, dims[name].multiple_of)
        if any(size not in dims[name].sizes for size in (own.min, *own.opt, own.max)):
            return f"a target can only narrow '{name}', which runs from {dims[name]}"
    return None
