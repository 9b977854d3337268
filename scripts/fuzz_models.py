"""Seeded PyTorch models that nobody chose, written out as a user would write them: `python fuzz_models.py SEED`.

A model is a few steps, each of which turns the tensor `x` into the next one or adds a result to `out`. A step is drawn
with random settings and kept if PyTorch can run it at every size that will be tried.
"""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

HEAD = "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\nfrom torchvision import ops\n"
TRAINED = """

def trained(norm, spread=1):
    for values in norm.state_dict().values():
        values.copy_(torch.randn(values.shape) / 2)
    if hasattr(norm, "running_var"):
        norm.running_var.uniform_(-spread, spread).exp_()
    return norm.eval()
"""
LARGEST = 60_000  # elements of a tensor
STEPS: list[Callable[[Draft], str]] = []
ALGEBRA: list[Callable[[Draft], str]] = []  # for the passes on layers' weights; a model starts with one from this seed
ALGEBRA_FROM = 2000
SUMMARIES: list[Callable[[Draft], str]] = []  # likewise, for the passes on what sums up an image or a text
SUMMARIES_FROM = 3000
SHARES: list[Callable[[Draft], str]] = []  # and for the passes around a softmax with many rows
SHARES_FROM = 4000
_INTEGERS = [
    ("uint8", 0, 255), ("int8", -128, 127), ("int16", -3000, 3000), ("int32", -(2**20), 2**20),
    ("int32", -(2**30), 2**30), ("int64", -50, 50), ("int64", 0, 2**20), ("int64", -(2**40), 2**40),
]  # fmt: skip


class Unfit(Exception):
    """The step does not suit this tensor."""


class Draft(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.dims: dict[str, dict[str, int]] = {}
        height, width = (self._size(name, self.randint(3, 9), 13, 0.4) for name in ("height", "width"))
        shape = [self._size("batch", 1, 5, 0.85), self.pick(1, 2, 3, 4, 6, 16), height, width]
        dtype, *bounds = self.choice(_INTEGERS)
        self.inputs: dict[str, dict[str, Any]] = {
            "x": {"shape": shape, "dtype": "float32", "range": self.pick([-1, 1], [-2.1, 2.6], [-0.5, 4])},
            "k": {"shape": [shape[0], 6], "dtype": dtype, "range": bounds},
        }
        ends = [{name: dim[end] for name, dim in self.dims.items()} for end in ("min", "opt", "max")]
        self.points = ends + [
            {name: self.randint(dim["min"], dim["max"]) for name, dim in self.dims.items()} for _ in range(7)
        ]
        self.members: list[str] = []
        self.lines: list[str] = []
        self.steps: list[str] = []
        self._scope: dict[str, Any] = {"self": torch.nn.Module(), "out": []}
        exec(HEAD + TRAINED, self._scope)
        rng = np.random.default_rng(seed)
        samples = (self.draw(point, rng) for point in self.points)
        self._states: list[Any] = [
            self._scope | {name: torch.from_numpy(x) for name, x in one.items()} for one in samples
        ]
        torch.manual_seed(seed)
        wanted = self.pick(1, 2, 2, 3)
        while seed >= SUMMARIES_FROM and not self.steps:
            self._try(self.choice(SHARES if seed >= SHARES_FROM else SUMMARIES))
        while len(self.steps) < wanted:
            self._try(self.choice(ALGEBRA if seed >= ALGEBRA_FROM and (not self.steps or self.flag()) else STEPS))
        if "integers" not in self.steps:
            del self.inputs["k"]

    def _size(self, name: str, low: int, spread: int, dynamic: float) -> int | str:
        high = low + self.randint(3, spread)
        if self.random() > dynamic:
            return self.randint(low, (low + high) // 2)
        self.dims[name] = {"min": low, "opt": self.randint(low, high), "max": high}
        return name

    def _try(self, step: Callable[[Draft], str]) -> None:
        before = list(self.members), list(self.lines), self._states
        try:
            self.do(step(self))
            self.steps.append(step.__name__)
        except (Unfit, RuntimeError, ValueError, IndexError, AssertionError, TypeError):
            self.members, self.lines, self._states = before

    def do(self, text: str) -> None:
        """Add statements, which are parted by semicolons."""
        code, states = compile(text, "step", "exec"), [one | {"out": list(one["out"])} for one in self._states]
        for state in states:
            with torch.no_grad():
                exec(code, state)
            x = state["x"]
            self.need(2 <= x.ndim <= 6 and x.dtype == torch.float32 and len(state["out"]) == len(states[0]["out"]))
            self.need(all(0 < one.numel() <= LARGEST and one.isfinite().all() for one in (x, *state["out"])))
        self.need(0.01 < states[2]["x"].std(correction=0) < 1000)  # or little would be left to compare
        self._states, self.lines = states, self.lines + text.split("; ")

    def draw(self, point: dict[str, int], rng: np.random.Generator) -> dict[str, np.ndarray]:
        def one(shape: list[Any], dtype: str, range: list[Any]) -> np.ndarray:
            sizes = [point.get(size, size) for size in shape]
            return (rng.uniform if dtype == "float32" else rng.integers)(range[0], range[1], sizes).astype(dtype)

        return {name: one(**spec) for name, spec in self.inputs.items()}

    def source(self) -> str:
        members = "".join(f"        self.m{index} = {text}\n" for index, text in enumerate(self.members))
        body = "".join(f"        {line}\n" for line in self.lines)
        head = HEAD + TRAINED * ("trained" in members)
        return (
            f"{head}\n\nclass Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n{members}\n"
            f"    def forward(self, {', '.join(self.inputs)}):\n        out = []\n{body}        return x, *out\n\n\n"
            "def build():\n    torch.manual_seed(0)\n    return Model().eval()\n"
        )

    @property
    def shape(self) -> list[Any]:
        """Of `x`, with None for a dynamic size."""
        sizes = zip(*(state["x"].shape for state in self._states))
        return [one[0] if len(set(one)) == 1 else None for one in sizes]

    def need(self, condition: Any) -> None:
        if not condition:
            raise Unfit

    def pick(self, *choices: Any) -> Any:
        return self.choice(choices)

    def flag(self) -> bool:
        return self.random() < 0.5

    def ints(self, count: int, low: int, high: int) -> tuple[int, ...]:
        return tuple(self.randint(low, high) for _ in range(count))

    def axis(self) -> int:
        """Seldom the batch, and counted from either end."""
        rank = len(self.shape)
        return self.randrange(self.random() > 0.12, rank) - rank * self.flag()

    def member(self, text: str) -> str:
        setattr(self._scope["self"], name := f"m{len(self.members)}", eval(text, self._scope))
        self.members.append(text)
        return f"self.{name}"

    def weights(self, *shape: int) -> str:
        return self.member(f"nn.Parameter(torch.randn({shape}))")

    def linear(self, given: int, made: int) -> str:
        return self.member(f"nn.Linear({given}, {made}, bias={self.random() < 0.8})")

    def conv(self, *settings: Any, rank: int = 2) -> str:
        return self.member(f"nn.Conv{rank}d({', '.join(map(str, settings))}, bias={self.random() < 0.7})")

    def batch_norm(self, channels: int, rank: int = 2) -> str:
        return self.member(f"trained(nn.BatchNorm{rank}d({channels}), {self.pick(1, 6)})")

    def image(self, channels: int, fixed: bool = False) -> None:
        """Give `x` four axes and these channels."""
        self.do(f"x = {self.conv(self.channels(), channels, 1)}(x).tanh()")
        if fixed and None in self.shape[2:]:
            self.do(f"x = F.interpolate(x, {self.ints(2, 3, 11)}, mode='bilinear')")

    def ranked(self, rank: int) -> list[Any]:
        while len(self.shape) != rank:
            self.do("x = x.flatten(-2)" if len(self.shape) > rank else "x = torch.stack([x, x.cos(), -x], -1)")
        return self.shape

    def channels(self, rank: int = 4) -> int:
        self.need(count := self.ranked(rank)[1])
        return int(count)

    def width(self) -> int:
        """Make the last axis a static one."""
        static = [axis for axis, size in enumerate(self.shape) if axis and size and size <= 64]
        if (axis := self.choice(static)) != len(self.shape) - 1:
            self.do(f"x = x.movedim({axis}, -1)")
        return int(self.shape[-1])


def step(weight: int = 1, among: list[Any] = STEPS) -> Callable[[Callable[[Draft], str]], None]:
    return lambda function: among.extend([function] * weight)


def _window(d: Draft, rank: int) -> tuple[tuple[int, ...], ...]:
    """Kernel, stride, padding and dilation."""
    kernel = d.ints(rank, 1, 4)
    return kernel, d.ints(rank, 1, 3), tuple(d.randint(0, k // 2) for k in kernel), d.ints(rank, 1, d.pick(1, 2))


@step(3)
def folding(d: Draft) -> str:
    d.ranked(4)
    kernel, stride, padding, dilation = _window(d, 2)
    settings = f"{kernel}, {dilation}, {padding}, {stride}"
    columns, between = f"F.unfold(x, {settings})", d.pick("", ".tanh()", ".softmax(1)")
    return d.pick(f"x = {columns}", *[f"x = F.fold({columns}{between}, x.shape[2:], {settings})"] * 3)


@step(2)
def outlook(d: Draft) -> str:
    """Windows with the channels last, where the moves become one index map."""
    d.ranked(4)
    (kernel, stride), pad = d.ints(2, 1, 3), d.randint(0, 1)
    settings, taps = f"{kernel}, 1, {pad}, {stride}", kernel * kernel
    return (
        f"v = {d.linear(d.width(), 16)}(x).permute(0, 3, 1, 2); "
        f"t = F.unfold(v, {settings}).reshape(x.shape[0], 16, {taps}, -1).permute(0, 3, 2, 1).tanh(); "
        f"t = t.permute(0, 3, 2, 1).reshape(x.shape[0], {16 * taps}, -1); "
        f"x = F.fold(t, v.shape[2:], {settings}).permute(0, 2, 3, 1)"
    )


@step(3)
def windows(d: Draft) -> str:
    """Shifted windows and merged patches."""
    d.ranked(4)
    (rows, columns), width = d.ints(2, 2, 3), d.pick(16, 32, 5)
    d.do(f"x = {d.linear(d.width(), width)}(x)")
    pads = f"(0, 0, 0, -x.shape[2] % {columns}, 0, -x.shape[1] % {rows})"
    split = f"x.shape[0], x.shape[1] // {rows}, {rows}, x.shape[2] // {columns}, {columns}, {width}"
    shifted = f"x.roll({d.ints(2, -3, 3)}, (1, 2))"
    return f"x = F.pad(x, {pads}); " + d.pick(
        f"x = {shifted}.reshape({split}).transpose(2, 3).reshape(-1, {rows * columns}, {width})",
        f"x = torch.cat([x[:, ::{rows}, ::{columns}], x[:, 1::{rows}, 1::{columns}]], -1)",
        f"x = x.flip({d.randint(0, 2)}).transpose(1, 2).roll({d.randint(-2, 2)}, {d.randint(0, 2)})",
    )


@step(3)
def sampling(d: Draft) -> str:
    rank, aligned = d.pick(2, 2, 3), d.flag()
    d.ranked(rank + 2)
    mode, padding = d.pick("bilinear", "nearest", "bicubic"), d.pick("zeros", "border", "reflection")
    shift = f"x.flatten(1).mean(1).reshape(-1{', 1' * (rank + 1)})"
    if d.flag():
        grid = f"{d.weights(1, *d.ints(rank, 1, 5), rank)} + {shift}"
    else:
        theta = f"{d.weights(1, rank, rank + 1)} + x.flatten(1).mean(1)[:, None, None]"
        grid = f"F.affine_grid({theta}, {d.pick('x.shape', f'(*x.shape[:2], *{d.ints(rank, 2, 5)})')}, {aligned})"
    return f"x = F.grid_sample(x, {grid}, {mode!r}, {padding!r}, {aligned})"


@step()
def deforming(d: Draft) -> str:
    channels, (kernel, stride, padding, dilation) = d.channels(), _window(d, 2)
    taps, settings = math.prod(kernel) * d.pick(1, 2), f"{kernel}, {stride}, {padding}, {dilation}"
    offsets = d.member(f"nn.Conv2d({channels}, {3 * taps}, {settings})")
    layer = d.member(f"ops.DeformConv2d({channels}, 4, {settings}, {d.pick(1, 2)})")
    mask = d.pick("None", f"t[:, :{taps}].sigmoid()")
    return f"t = {offsets}(x); x = {layer}(x, t[:, {taps}:] * 2, {mask})"


@step()
def regions(d: Draft) -> str:
    d.ranked(4)
    boxes = d.member("nn.Buffer(torch.cat([torch.zeros(3, 1), torch.rand(3, 2).repeat(1, 2) * 8 - 2], 1))")
    size = f"x.mean().sigmoid() * torch.tensor([0, 0, 0, {d.randint(1, 19)}, {d.randint(1, 19)}])"
    settings = f"{d.ints(2, 1, 4)}, {d.pick(1.0, 0.5, 0.3)}, {d.pick(-1, 1, 2, 3)}, {d.flag()}"
    return f"x = ops.roi_align(x, {boxes} + {size}, {settings})"


@step(6)
def pooling(d: Draft) -> str:
    d.ranked((rank := d.pick(1, 2, 2, 2, 3)) + 2)
    kernel, stride, padding, dilation = _window(d, rank)
    window, ceil = f"{kernel}, {stride}, {padding}", d.flag()
    return d.pick(
        f"x = F.max_pool{rank}d(x, {window}, {dilation}, {ceil})",
        f"x, t = F.max_pool{rank}d(x, {window}, {dilation}, {ceil}, True); out.append(t)",
        f"x = F.avg_pool{rank}d(x, {window}, {ceil}, {d.flag()})",
        f"x = F.avg_pool{rank}d(x, {window}, {ceil}, {d.flag()}{d.pick('', '', ', 3')})",
        f"x = F.lp_pool{rank}d(x, 2, {kernel[0]}, {stride[0]}, {ceil})",
        f"v, t = F.max_pool{rank}d(x, {window}, return_indices=True); "
        f"x = F.max_unpool{rank}d(v, t, {window}, x.shape[2:])",
    )


@step(2)
def adaptive_pooling(d: Draft) -> str:
    d.ranked((rank := d.pick(1, 2, 2, 3)) + 2)
    sizes = tuple(d.pick(1, 2, 3, 5, 7, None) for _ in range(rank))
    indexed = f"x, t = F.adaptive_max_pool{rank}d(x, {sizes}, True); out.append(t)"
    return d.pick(indexed, *(f"x = F.adaptive_{kind}_pool{rank}d(x, {sizes})" for kind in ("avg", "avg", "max")))


@step(6)
def resizing(d: Draft) -> str:
    d.ranked((rank := d.pick(1, 2, 2, 2, 2, 3)) + 2)
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    mode = d.pick(*smooth, *smooth, "nearest", "nearest-exact", "area")
    factors = tuple(d.pick(0.5, 0.6, 0.75, 1.0, 1.3, 1.5, 2.0, 3.0) for _ in range(rank))
    size = d.pick(
        f"size={d.ints(rank, 1, 14)}",
        f"size=[size {d.pick('* 2', '// 2', '+ 3', '- 1')} for size in x.shape[2:]]",
        f"scale_factor={factors}",
        f"scale_factor={factors}, recompute_scale_factor={d.flag()}",
    )
    more = f", align_corners={d.flag()}, antialias={rank == 2 and d.flag()}" if mode in smooth else ""
    return f"x = F.interpolate(x, {size}, mode={mode!r}{more})"


@step(3)
def padding(d: Draft) -> str:
    mode = d.pick("constant", "reflect", "replicate", "circular")
    pads = d.ints(2 * d.randint(1, len(d.shape) - 1), d.pick(0, 0, -1), 3)
    return f"x = F.pad(x, {pads}, {mode!r}, {d.pick(0, 0.7) if mode == 'constant' else None})"


@step(2)
def convolution(d: Draft) -> str:
    rank = d.pick(1, 2, 2)
    channels, (kernel, stride, padding, dilation) = d.channels(rank + 2), _window(d, rank)
    settings = f"{channels}, {d.pick(2, 4, 16)}, {kernel}, {stride}, {padding}, dilation={dilation}"
    mode = d.pick("zeros", "reflect", "circular")
    kind = d.pick(f"Conv{rank}d({settings}, padding_mode={mode!r})", f"ConvTranspose{rank}d({settings})")
    made = f"{d.member(f'nn.{kind}')}(x)"
    return d.pick(f"x = {made}", f"x = {made}", f"x = F.mish({made})", f"t = {made}; x = t * F.softplus(t).tanh()")


@step(3)
def scattering(d: Draft) -> str:
    axis, how = d.axis(), d.pick("sum", "prod", "mean", "amax", "amin")
    index, own = f"((x * 5).abs().long() % x.shape[{axis}])", f"include_self={d.flag()}"
    rows = f"(torch.arange(x.shape[{axis}]) * {d.randint(1, 3)} // 4)"
    return d.pick(
        f"x = x.scatter_add({axis}, {index}, x.cos())",
        *[f"x = x.scatter_reduce({axis}, {index}, x.cos(), {how!r}, {own})"] * 2,
        f"x = x.scatter({axis}, {index}.narrow({axis}, 0, 1), 0.5)",
        f"x = x.gather({axis}, {index})",
        f"x = x.index_add({axis}, {rows}, x.cos(), alpha={d.pick(1, 0.5)})",
        f"x = x.index_reduce({axis}, {rows}, x.cos(), {how!r}, {own})",
        f"x = x.index_put((torch.arange(x.shape[0]) // 2 - {d.pick(0, 1)},), x.cos(), True)",
        f"x = x.clone(); x[:, {d.pick('1:', '::2', ':-1', '-1', '0')}] {d.pick('=', '+=', '*=')} 0.5",
    )


@step(3)
def masks(d: Draft) -> str:
    width, limit = d.width(), d.pick(-0.3, 0.1, 0.6, 0.9)
    rows = f"t = x[..., 0] > {limit}; x = x.clone(); "
    return d.pick(
        lambda: f"{rows}x[t] = {d.linear(width, width)}(x[t]){d.pick('', '.softmax(-1)', '.relu()')}",
        lambda: f"{rows}x[t] {d.pick('=', '+=', '*=')} {d.weights(width)}",
        lambda: f"t = x > {limit}; x = x.clone(); x[t] = x[t] * 2 + 1",
        lambda: f"out.append(x[x > {limit}].{d.pick('sum', 'mean', 'norm')}())",
        lambda: f"{rows}out.append(x[t].{d.pick('sum', 'mean', 'amax')}(0))",
        lambda: f"x = x.masked_scatter(x > {limit}, x.cos())",
        lambda: f"x = x.masked_fill(x.{d.pick('triu', 'tril')}({d.randint(-1, 2)}) > {limit}, -2)",
        lambda: f"x = torch.where((x > {limit}).{d.pick('any', 'all')}({d.axis()}, keepdim=True), x, -x)",
        lambda: f"x = torch.where(torch.ones_like(x, dtype=torch.bool), x, -x) + torch.zeros({d.pick(1, width)})",
    )()


@step(4)
def attention(d: Draft) -> str:
    d.ranked(d.pick(3, 3, 4))
    given, (heads, depth) = d.width(), d.pick((1, 4), (2, 3), (2, 8), (3, 1))
    d.do("x = x.flatten(1, -2); b, n = x.shape[:2]")
    d.need(max(state["n"] for state in d._states) <= 150)
    joint = f"{d.linear(given, 3 * heads * depth)}(x)"
    apart = ", ".join(
        f"{d.linear(given, count * depth)}(x).reshape(b, n, {count}, {depth}).transpose(1, 2)"
        for count in (heads, *[d.pick(heads, 1)] * 2)
    )
    parted = d.pick(
        f"q, key, v = {apart}",
        f"q, key, v = {joint}.reshape(b, n, 3, {heads}, {depth}).permute(2, 0, 3, 1, 4).unbind(0)",
        f"t = {joint}.reshape(b, n, {heads}, 3, {depth}).permute(3, 0, 2, 1, 4); q, key, v = t[0], t[1], t[2]",
        f"q, key, v = [one.reshape(b, n, {heads}, {depth}).transpose(1, 2) for one in {joint}.chunk(3, -1)]",
    )
    seen = "(x[:, None, None, :, 0] > 0.3)"
    mask = d.pick(
        "None", "is_causal=True", "scale=0.7", seen, "torch.ones(1, 1, n, n, dtype=torch.bool).expand(b, 1, n, n)",
        "torch.zeros(n, n)", f"torch.where({seen}, 0, {d.pick('-torch.inf', -30.0)})", "x[:, None, :, :1]",
    )  # fmt: skip
    fused = f"F.scaled_dot_product_attention(q, key, v, {mask})"
    scaled = d.pick(f"q * {depth**-0.5:.3} @ key.mT", f"q @ key.mT / {depth**0.5:.3}", f"0.6 * (q @ key.mT) + {seen}")
    mixed = d.pick(fused, fused, f"({scaled}).softmax(-1) @ v")
    read = d.pick("", "", "[:, 0]", "[:, -1]", "[:, :1]")
    return f"{parted}; t = {mixed}; x = {d.linear(heads * depth, 5)}(t.transpose(1, 2).flatten(2)){read}"


@step(4)
def token_layers(d: Draft) -> str:
    given, width = d.width(), d.pick(4, 6, 16)
    d.do(f"x = {d.linear(given, width)}(x)")
    gain = d.pick("0.3", d.weights(width), d.weights(1), d.weights(1, 1, width))
    norm = d.pick(
        d.member(f"nn.LayerNorm({width})") + "(x)",
        f"F.layer_norm(x, ({width},), {d.weights(width)}, {d.weights(width)})",
        f"F.layer_norm(x, ({width},))",
        f"F.rms_norm(x, ({width},), eps=1e-3)",
    )
    inner = f"{d.linear(width, width)}({d.pick('F.gelu', 'F.silu', 'F.hardswish', 'F.mish', '')}({norm}))"
    read = d.pick("", "", "[:, 0]", "[..., 1]", "[..., :2]", "[:, -1:]", "[..., 0, :]", "[0]")
    return f"x = ({d.pick('x + ', '')}{inner} * {gain}){read}"


@step()
def norms(d: Draft) -> str:
    channels = d.channels(d.pick(3, 4))
    return d.pick(
        f"x = F.group_norm(x, {d.pick(1, 2)}, {d.weights(channels)}, eps=0.01)",
        "x = F.instance_norm(x, eps=0.01)",
        f"x = F.layer_norm(x, x.shape[-{d.randint(1, 2)}:], eps=0.01)",
        f"x = F.normalize(x, {d.pick(1, 2)}, {d.axis()}, eps=0.1)",
        f"x = x.{d.pick('softmax', 'log_softmax')}({d.axis()})",
    )


@step(4)
def selecting(d: Draft) -> str:
    axis = d.axis() % len(d.shape)
    cut = d.pick("0", "-1", "1", ":1", "1:2", "-2:", "1:-1", "::2", "1::3", ":100", "[0, -1, 0]", "None")
    if d.flag():
        d.do(f"x = {d.pick('x.sigmoid()', 'x * x.mean(-1, keepdim=True)', f'x.softmax({d.axis()})', 'x.mT')}")
    return d.pick(
        *[f"x = x[{':, ' * axis}{cut}]"] * 4,
        f"t = x.chunk({d.randint(2, 3)}, {axis}); x = torch.cat([t[-1], t[0].tanh()], {axis})",
        f"t = x.split({d.randint(1, 3)}, {axis}); out.append(t[0]); x = t[1]",
        f"t = x.unbind({axis}); x = t[0] * t[-1]",
    )


@step(5)
def moving(d: Draft) -> str:
    rank, axis = len(d.shape), d.axis()
    order = [0, *d.sample(range(1, rank), rank - 1)] if d.flag() else [1, 0, *range(2, rank)]
    moves = [
        f"permute({order})", f"roll({d.randint(-7, 7)}, {axis})", f"flip({axis})", f"flatten({axis})", "mT",
        f"unsqueeze({axis}).transpose({d.axis()}, -1)", f"unflatten({axis}, (-1, {d.pick(1, 2, 3)}))",
        f"repeat_interleave(2, {axis})", f"repeat({d.ints(rank, 1, 2)})", f"roll({d.randint(-3, 3)})",
        f"unfold({axis}, {d.randint(1, 3)}, {d.randint(1, 2)})", "reshape(x.shape[0], -1, x.shape[-1])",
        f"diagonal({d.randint(-1, 1)}, -2, -1)", "reshape(x.shape)",
    ]  # fmt: skip
    shuffled = f"x = F.pixel_{d.pick('shuffle', 'unshuffle')}(x, 2)"
    return d.pick(shuffled, *["x = x." + ".".join(d.choices(moves, k=d.randint(1, 3)))] * 9)


@step(2)
def reducing(d: Draft) -> str:
    axis, keep = d.axis(), d.flag()
    return d.pick(
        f"x = x.{d.pick('sum', 'mean', 'amax', 'amin', 'logsumexp', 'var')}({axis}, keepdim={keep})",
        f"out.append(x.{d.pick('argmax', 'argmin')}({d.pick(axis, None)}))",
        f"x = x.topk({d.randint(1, 3)}, {axis}, {d.flag()}).values",
        f"x = x.sort({axis}, {d.flag()}).values",
        f"x = x.{d.pick('median(', 'kthvalue(2, ')}{axis}, {keep}).values",
        f"x = x.quantile({d.pick(0.3, 0.5)}, {axis}, {keep})",
        f"x = x.tanh().{d.pick('cumsum', 'cumprod', 'logcumsumexp')}({axis})",
        f"x, t = x.{d.pick('cummax', 'cummin')}({axis}); out.append(t)",
        f"out.append(torch.bucketize(x, torch.tensor([-0.5, 0.1, 0.2, 0.9]), right={keep}))",
    )


@step(4)
def integers(d: Draft) -> str:
    text = "k"
    for _ in range(d.randint(1, 2)):
        other, small = d.pick("k.flip(1)", "k[:, :1]", 7, 15, 100, -3), d.pick(3, 7, 10, -5)
        text = d.pick(
            *(f"({text} {operator} {other})" for operator in "&|^+-*"),
            f"(~{text})",
            f"({text} {d.pick('<<', '>>')} {d.pick(1, 3, '(k & 3)')})",
            f"({text} {d.pick('//', '%')} {small})",
            d.pick(f"{text}.fmod({small})", f"{text}.div({small}, rounding_mode={d.pick('trunc', 'floor')!r})"),
            f"{text}.{d.pick('abs()', 'clamp(2, 90)', 'cumsum(1)', 'amax(1, True)', 'maximum(k.flip(1))')}",
            f"torch.where((k > 9) {d.pick('&', '|', '^')} (k.flip(1) % 2 == 0), {text}, k)",
        )
    return f"out.append({text})"


@step()
def fourier(d: Draft) -> str:
    axis, size, norm = d.axis(), d.pick(None, None, 4, 7), d.pick("backward", "ortho", "forward")
    return d.pick(
        f"x = torch.view_as_real(torch.fft.{d.pick('fft', 'rfft', 'ifft')}(x, {size}, {axis}, {norm!r}))",
        f"x = torch.fft.irfft(torch.fft.rfft(x, dim={axis}) * 0.5, {size or f'x.shape[{axis}]'}, {axis}, {norm!r})",
        f"x = torch.fft.{d.pick('fft2', 'rfft2')}(x, norm={norm!r}).{d.pick('real', 'abs()')}",
    )


@step()
def matrices(d: Draft) -> str:
    width, order = d.width(), d.randint(1, 4)
    return d.pick(
        lambda: f"x = torch.linalg.det({d.linear(width, order**2)}(x).unflatten(-1, ({order}, {order})))",
        lambda: f"x = torch.einsum({d.pick('...I,Ij->...j', '...i,ij->...ji')!r}, x, {d.weights(width, 3)})",
        lambda: f"x = {d.weights(width)} @ x.mT",
        lambda: f"x = x @ x.mT * {d.pick(0.5, 2)}",
    )()


@step()
def recurrence(d: Draft) -> str:
    d.ranked(3)
    settings = f"{d.width()}, 3, batch_first={d.flag()}, bidirectional={d.flag()}"
    d.need(max(d._states[2]["x"].shape[:2]) <= 24)  # PyTorch traces a fixed length step by step, which is slow
    layer = d.member(f"nn.{d.pick('LSTM', 'GRU', 'RNN')}({settings})")
    return f"x = {layer}(x)[0]"


def _activated(d: Draft, text: str) -> str:
    return d.pick("F.relu", "F.relu", "F.silu", "F.relu6", "F.hardswish", "F.sigmoid", "F.leaky_relu", "") + f"({text})"


@step(4, ALGEBRA)
def three_by_three(d: Draft) -> str:
    """Stacks of them, with what may stand between two."""
    d.image(width := d.pick(2, 3, 8), fixed=True)
    for _ in range(d.randint(1, 3)):
        dilation = d.ints(2, 1, d.pick(1, 1, 3))
        made = _activated(d, f"{d.conv(width, width, 3, 1, dilation, dilation)}(x)")
        odd = d.conv(2 * width, width, 3, 1, d.ints(2, 0, 2))
        d.do(
            d.pick(
                f"x = {made}",
                f"x = {_activated(d, f'x {d.choice(_OPERATORS)} {made}')}",
                f"x = {d.batch_norm(width)}({made}) * {d.weights(width, 1, 1)}",
                f"x = F.max_pool2d({made}, 2, ceil_mode={d.flag()})",
                f"x = F.interpolate({made}, scale_factor={d.ints(2, 1, 2)})",
                f"x = {odd}(torch.cat([{made}, x], 1))",
                f"x = {made}.clamp({d.pick(-0.1, 0.1)}); out.append(x)",
            )
        )
    return d.pick("x = x.flatten(1)", f"x = {d.conv(width, 4, 3, 1, 1)}(x)")


_OPERATORS = "++-*"


@step(3, ALGEBRA)
def parallel_branches(d: Draft) -> str:
    d.image(width := d.pick(4, 6))
    stride, groups = d.pick(1, 1, 2), d.pick(1, 1, 2, width)

    def branch(kernel: tuple[int, int], dilation: int = 1) -> str:
        pads = tuple(size // 2 * dilation for size in kernel)
        made = f"{d.conv(width, width, kernel, stride, pads, dilation, d.pick(groups, groups, groups, 1))}(x)"
        return d.pick(made, f"{d.batch_norm(width)}({made})", f"{made} * 0.7", f"{d.conv(width, width, 1)}({made})")

    terms = [branch(d.pick((3, 3), (5, 5))), *(branch(d.pick((1, 1), (1, 3), (3, 3)), d.pick(1, 1, 2)) for _ in "ab")]
    terms += d.sample(["x", f"{d.batch_norm(width)}(x)", "x.cos()"], d.randint(0, 2) * (stride == 1))
    return f"x = {' + '.join(d.sample(terms, len(terms)))}"


@step(2, ALGEBRA)
def low_rank(d: Draft) -> str:
    given, width = d.width(), d.pick(4, 6)
    thin = f"{d.linear(2, width)}({d.linear(given, 2)}(x)){d.pick('', ' * 0.5', f' * {d.weights(width)}')}"
    return f"x = {d.linear(given, width)}(x) + {thin}"


@step(4, ALGEBRA)
def resampled(d: Draft) -> str:
    kernel = d.pick((1, 1, 0), (3, 1, 1))
    d.image(width := 6 if kernel[0] == 1 else 64, fixed=d.flag())
    mode, size = d.pick("nearest", "nearest", "nearest-exact", "bilinear", "bicubic"), d.pick(2.0, 2.0, 2.0, 1.5)
    large = f"F.interpolate(x, {d.pick(*[f'scale_factor={size}'] * 3, 'size=(12, 14)')}, mode={mode!r})"
    pool = d.pick(f"F.avg_pool2d(t, 3, 2, {d.pick(0, 1)}, {d.flag()}, {d.flag()})", "t.mean((2, 3), True)")
    return d.pick(
        lambda: f"x = {d.conv(width, 4, *kernel)}({large})",
        lambda: (
            f"t = F.interpolate(x[:, :2], scale_factor=2.0, mode='bilinear').sin(); "
            f"x = {d.conv(width + 2, 4, *kernel)}(torch.cat([t, F.interpolate(x, scale_factor=2.0)], 1))"
        ),
        lambda: f"t = {d.conv(width, 8, 1)}(x); x = {pool}",
    )()


@step(3, ALGEBRA)
def normed(d: Draft) -> str:
    if d.random() < 0.3:
        norm = d.member(f"trained(nn.LayerNorm({(width := d.width())}, 0.01, bias={d.flag()}))")
        given = d.pick("x", "x.flatten(1, -2) + x.flatten(1, -2).cos()")
        return f"t = {norm}({given}); x = {d.linear(width, 4)}(t) * {d.pick(1, f'{d.linear(width, 4)}(t).tanh()')}"
    d.image(width := d.pick(4, 6))
    norm = d.pick(*[d.batch_norm(width)] * 2, d.member(f"trained(nn.GroupNorm(2, {width}, 0.01))"))
    return d.pick(
        *[f"x = {d.conv(width, 4, d.pick(1, 2, 3), d.pick(1, 2), d.pick(0, 0, 0, 1), 1, d.pick(1, 2))}({norm}(x))"] * 3,
        f"x = {d.linear(width, 3)}({d.batch_norm(width, 1)}(x.amax((2, 3))))",
    )


@step(3, ALGEBRA)
def siblings(d: Draft) -> str:
    d.image(width := d.pick(3, 4), fixed=d.flag())
    window, gate = d.pick((1, 1, 0), (3, 2, 1)), _activated(d, "{}")
    a, b, wide = (gate.format(f"{d.conv(width, made, *window)}(x)") for made in (2, 5, 32))
    return d.pick(
        f"out.append({a}); x = {b}",
        f"a, b = {wide}.chunk(2, 1); x = a * b.cos()",
        f"t = x.movedim(1, -1); x = torch.cat([{d.linear(width, 2)}(t), {d.linear(width, 3)}(t)], -1)",
        "x = F.interpolate(x, (16, 17)).softmax(1)",
    )


@step(3, SUMMARIES)
def class_token(d: Draft) -> str:
    d.ranked(3)
    given, (heads, depth), asking = d.width(), d.pick((1, 8), (2, 16), (3, 16)), d.pick(1, 1, 2)
    d.do(f"x = torch.cat([x.sin(), x, x.cos()], 1).repeat(1, 3, 1); t = x[:, :{asking}]")
    q, key, v = (
        f"{d.linear(given, heads * depth)}({x}).unflatten(2, ({heads}, {depth})).transpose(1, 2)" for x in "txx"
    )
    mask = d.pick("None", "x[:, None, None, :, 0] > 0.3", "x[:, None, None, :, 0]")
    gate = d.pick("softmax(-1)", "softmax(-2)", "mul(0.1)")
    return "x = " + d.pick(f"F.scaled_dot_product_attention({q}, {key}, {v}, {mask})", f"({q} @ {key}.mT).{gate} @ {v}")


@step(3, SUMMARIES)
def means(d: Draft) -> str:
    d.image(d.pick(3, 16), fixed=True)
    return d.pick(
        "x = x * x.mean((2, 3), True).sigmoid()",
        f"x = x.mean({d.pick((-1, -2), (2, 3), (1, 2))})",
        f"x = F.avg_pool2d(x, {d.ints(2, 1, 3)}, {d.ints(2, 1, 2)}, 0, True, {d.flag()})",
    )


@step(1, SHARES)
def short_rows(d: Draft) -> str:
    d.image(width := d.pick(1, 2), fixed=True)
    d.do(f"x = F.interpolate(x, {d.pick((64, 65), (70, 60), (20, 20))}, mode='bilinear').movedim(1, -1)")
    d.do(f"x = {d.linear(width, 2)}(x) * 4{d.pick('', '; x = x.flatten(1, 2)')}")
    return f"x = x.softmax({d.pick(-1, -1, len(d.shape) - 1, -2)})"


@step(1, SHARES)
def encoder(d: Draft) -> str:
    d.image(width := 8, fixed=True)
    d.do(f"x = F.interpolate(x, {d.pick((1, 131), (2, 73), (12, 12))}, mode='bilinear').flatten(2).mT")
    for _ in range(d.randint(1, 2)):
        d.do(f"t = {d.member(f'trained(nn.LayerNorm({width}))')}(x)")
        q, key, v = (f"{d.linear(width, width)}(t).unflatten(2, (2, 4)).transpose(1, 2)" for _ in "qkv")
        mixed = f"F.scaled_dot_product_attention({q}, {key}, {v}, is_causal={d.random() < 0.2})"
        d.do(f"x = x + {d.linear(width, width)}({mixed}.transpose(1, 2).flatten(2))")
    return d.pick("x = x.mean(1)", "x = x[:, -1]", "x = x.tanh()")


if __name__ == "__main__":
    draft = Draft(int(sys.argv[1]))
    print(f"# inputs: {draft.inputs}\n# dims: {draft.dims}\n{draft.source()}")
