"""The keys for what happens around a model: how a photograph becomes its input, and its result an answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from enginesmith.core.fields import Code, OrOne, Section, choose, code_reference, misfit, one_of

DECODERS = ("yolo", "yolov5", "detr", "detr_sigmoid", "torchvision")
MOST_DETECTIONS = 1000
FRAME, SIDES = "image", ("height", "width")  # an engine's input under `before: image`, and its sizes
LUMA = (19595, 38470, 7471)  # grey from RGB, in 65536ths, as PIL has it
WHOLE = 1 << 14  # a weight of 1 in a resize that rounds; its sums are then exact in FP32

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Channels = Literal["rgb", "bgr", "grey", "gray"]
Layout = Literal["nchw", "nhwc"]
Pooling = Literal["mean", "cls", "max", "last"]
Size = Annotated[list[PositiveInt], OrOne, Field(min_length=1, max_length=2)]


def side_axes(shape: Sequence[Any]) -> tuple[int, int]:
    """Where the height and the width of a batch of images are."""
    return (1, 2) if shape[3] in (1, 3) and shape[1] not in (1, 3) else (2, 3)


def word_or_code(*words: str) -> BeforeValidator:
    """One of these words in any letter case, or file.py:function."""

    def read(given: Any, info: ValidationInfo) -> str:
        return code_reference(given, info) if isinstance(given, str) and ":" in given else choose(given, words)

    return BeforeValidator(read)


class Preprocess(Section):
    resize: Size | None = None
    """The short side, or [height, width] (default: the crop's size, or else the input's)."""
    max_size: PositiveInt | None = None
    """With a short side in `resize`: the most that the long side may be. Nothing is then cropped."""
    crop: Size | None = None
    """A centre crop: one side, or [height, width]."""
    letterbox: Size | None = None
    """In place of the keys above: fit the whole photograph into the middle of [height, width], and fill the rest."""
    fill: Annotated[int, Field(ge=0, le=255)] = 114
    """The grey around a letterboxed photograph."""
    interpolation: Annotated[Interpolation, one_of(Interpolation)] = "bilinear"
    """nearest, bilinear, bicubic or lanczos."""
    antialias: bool = True
    """true resizes as PIL does, and false as OpenCV does."""
    channels: Annotated[Channels, one_of(Channels)] = "rgb"
    """rgb, bgr or grey."""
    layout: Annotated[Layout, one_of(Layout)] = "nchw"
    """nchw or nhwc."""
    scale: PositiveFloat = 1 / 255
    """What pixels are multiplied by first. Integer inputs get the raw pixels."""
    mean: Annotated[list[float], OrOne] = [0.0]
    """Subtracted from each channel."""
    std: Annotated[list[PositiveFloat], OrOne] = [1.0]
    """Each channel is then divided by this."""
    factory: Code | None = None
    """In place of the keys above: a function from a PIL image or a text to one sample's array or arrays."""

    @property
    def channel_count(self) -> int:
        return 3 if self.channels in ("rgb", "bgr") else 1

    @property
    def rounds(self) -> bool:
        """Pixels are whole after each direction, as in PIL. Only this filter's weights follow from whole numbers."""
        return self.antialias and self.interpolation == "bilinear"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("mean", "std"):
            if len(getattr(self, key)) not in (1, self.channel_count):
                raise misfit(f"give one number, or one for each {self.channels} channel", key)
        if self.letterbox and (self.resize or self.crop):
            raise misfit("a letterbox does its own resizing and crops nothing; remove `resize` and `crop`", "letterbox")
        if self.max_size and (self.crop or len(self.resize or ()) != 1 or self.max_size < min(self.resize or ())):
            raise misfit("goes with a short side in `resize` that is no larger, and with no `crop`", "max_size")
        if self.interpolation == "lanczos" and not self.antialias:
            raise misfit("lanczos is only PIL's; use bicubic, or leave `antialias` out", "antialias")
        return self


class Detections(Section):
    decode: Annotated[str, word_or_code(*DECODERS)]
    """yolo, yolov5, detr, detr_sigmoid, torchvision, or a file.py:function that gives (boxes, scores)."""
    min_score: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """Only candidates that score above this are kept."""
    iou: Annotated[float, Field(ge=0, le=1)] = 0.45
    """A box goes if it overlaps a better one of its class by more than this. With 1, none does."""
    limit: Annotated[int, Field(ge=1, le=MOST_DETECTIONS)] = 100
    """The most boxes for one photograph, up to 1000."""

    @property
    def is_users(self) -> bool:
        return self.decode not in DECODERS


class Embedding(Section):
    pooling: Annotated[Pooling, one_of(Pooling)] = "mean"
    """mean, max or last, of the tokens that the mask keeps, or cls for the first token."""
    normalize: bool = False
    """Scale each embedding to a length of 1."""


class After(Section):
    detections: Detections | None = None
    """Gives `boxes`, `scores`, `labels` and `count`."""
    top_k: PositiveInt | None = None
    """Gives the softmax `scores` and the `labels` of this many classes."""
    segments: bool = False
    """Gives `labels`, the best class of each pixel."""
    embedding: Embedding | None = None
    """Gives `embedding`, one vector for each text."""

    @field_validator("embedding", mode="before")
    @classmethod
    def _switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(bool(step) for _, step in self) != 1:
            raise misfit("give exactly one of detections, top_k, segments and embedding")
        return self

    @property
    def is_spatial(self) -> bool:
        """Its answers are places in the image."""
        return bool(self.detections or self.segments)

    @property
    def kind(self) -> str:
        return next(name for name, step in self if step)
