"""Complex tensors as pairs of real ones."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from enginesmith.core.errors import EnginesmithError
from enginesmith.frontend.export.lowerings.splicing import Pair, operator_name

# Operators that treat the two parts alike.
_LINEAR = """
    alias cat chunk clone constant_pad_nd contiguous cumsum detach diagonal expand expand_as fft_fftshift fft_ifftshift
    flatten flip gather index index_select lift_fresh_copy mean movedim mT narrow neg numpy_T pad permute repeat
    repeat_interleave reshape resolve_conj resolve_neg roll select slice split split_with_sizes squeeze stack sum
    swapaxes t tile transpose tril triu unbind unflatten unsqueeze view view_as _unsafe_view zeros_like empty_like
    new_zeros new_empty zeros empty zero
""".split()  # noqa: SIM905
_LINEAR_IN_TWO = dict.fromkeys(("slice_scatter", "select_scatter", "copy"), (0, 1))
_LINEAR_IN_TWO |= {"index_put": (0, 2), "where": (1, 2)}
_PRODUCTS = {"mul", "matmul", "mm", "bmm", "outer", "dot", "tensordot"}


def pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if torch.is_tensor(value):
        value = value if value.is_floating_point() else value.float()
        return Pair(value, torch.zeros_like(value))
    return Pair(value.real, value.imag) if isinstance(value, complex) else Pair(value, 0.0)


def _is_real(value: Any) -> bool:
    return not isinstance(value, Pair | complex)


def product(multiply: Any, a: Any, b: Any) -> Any:
    if _is_real(a):
        return pair(b).map(lambda part: multiply(a, part))
    if _is_real(b):
        return pair(a).map(lambda part: multiply(part, b))
    a, b = pair(a), pair(b)
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return Pair(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


def _add(a: Any, b: Any, alpha: float = 1) -> Pair:
    a, b = pair(a), pair(b)
    return Pair(a.real + alpha * b.real, a.imag + alpha * b.imag)


def _divide(a: Any, b: Any) -> Any:
    if _is_real(b):
        return pair(a).map(lambda part: part / b)
    b = pair(b)
    return product(lambda x, y: x * y, a, Pair(b.real, -b.imag)).map(lambda part: part / (b.real**2 + b.imag**2))


def _magnitude(z: Pair) -> Any:
    return (z.real.square() + z.imag.square()).sqrt()


def angle(z: Pair) -> Any:
    """atan2, with PyTorch's answers on the axes: 0 at the origin, and pi on the negative reals."""
    steep = z.imag.abs() > z.real.abs()
    ratio = torch.where(steep, z.real, z.imag) / torch.where(steep, z.imag, torch.where(z.real == 0, 1, z.real))
    half_turn = torch.where(z.imag < 0, -torch.pi, torch.pi)
    return torch.where(steep, half_turn / 2 - ratio.atan(), ratio.atan() + torch.where(z.real < 0, half_turn, 0))


def _polar(length: Any, turn: Any) -> Pair:
    return Pair(length * turn.cos(), length * turn.sin())


def _power(z: Pair, exponent: float) -> Any:
    if exponent in (1, 2, 3, 4):
        return functools.reduce(functools.partial(product, torch.mul), [z] * int(exponent))
    return _polar(_magnitude(z) ** exponent, angle(z) * exponent)


def _einsum(equation: str, operands: list[Any], **_: Any) -> Any:
    """Multilinear, so expand one complex operand at a time."""
    at = next((index for index, operand in enumerate(operands) if isinstance(operand, Pair)), None)
    if at is None:
        return torch.einsum(equation, *operands)
    parts = operands[at].real, operands[at].imag
    real, imag = (_einsum(equation, [*operands[:at], part, *operands[at + 1 :]]) for part in parts)
    return Pair(real.real - imag.imag, real.imag + imag.real) if isinstance(real, Pair) else Pair(real, imag)


_FORMULAS: dict[str, Any] = {
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "complex": lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    "polar": _polar,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": _magnitude,
    "angle": angle,
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _add(b, a, -alpha),
    "div": _divide,
    "reciprocal": lambda z: _divide(1.0, z),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: Pair(_magnitude(z).log(), angle(z)),
    "pow": _power,
    "square": lambda z: _power(z, 2),
    "sqrt": lambda z: _power(z, 0.5),
    "einsum": _einsum,
    "ones_like": lambda z, **_: pair(torch.ones_like(z.real)),
    "sym_size": lambda z, axis: z.real.shape[axis],
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), lambda z: Pair(z.real, -z.imag)),
}


def handler(node: Any, line: str | None) -> Any:
    name, result = operator_name(node).removesuffix("_copy") or "_to", node.meta.get("val")
    if name in ("to", "_to", "type_as"):
        wanted = result.dtype.to_real()
        return lambda z, *_, **__: pair(z).map(lambda x: x.to(wanted)) if result.is_complex() else z.real.to(wanted)
    if name in _PRODUCTS:
        multiply = (lambda x, y: x * y) if name == "mul" else node.target
        return lambda a, b, *rest: product(lambda x, y: multiply(x, y, *rest), a, b)
    if name in _FORMULAS:
        return _FORMULAS[name]
    if operator_name(node) not in _LINEAR and name not in _LINEAR and name not in _LINEAR_IN_TWO:
        raise EnginesmithError(f"{line}: {name} of complex tensors cannot be exported; write it with .real and .imag")

    def on_each_part(*args: Any, **kwargs: Any) -> Any:
        both = _LINEAR_IN_TWO.get(name, ())
        given: list[Any] = [pair(arg) if index in both else arg for index, arg in enumerate(args)]
        if name in ("cat", "stack"):
            given[0] = [pair(item) for item in given[0]]

        def call(part: str) -> Any:
            def pick(x: Any) -> Any:
                return getattr(x, part) if isinstance(x, Pair) else x.to_real() if isinstance(x, torch.dtype) else x

            positional, named = tree_map(pick, (given, kwargs), is_leaf=lambda x: isinstance(x, Pair))
            return node.target(*positional, **named)

        real, imag = call("real"), call("imag")
        if torch.is_tensor(real):
            return Pair(real, imag)
        return [Pair(*parts) for parts in zip(tree_leaves(real), tree_leaves(imag))]

    return on_each_part


def split_constant(node: Any, program: Any) -> Pair:
    """Store a complex parameter, buffer or constant as real numbers, and give the nodes that read its parts."""
    key = next(spec.target for spec in program.graph_signature.input_specs if spec.arg.name == node.name)
    store = program.state_dict if key in program.state_dict else program.constants
    real = torch.view_as_real(store[key].detach().resolve_conj()).clone()
    store[key] = torch.nn.Parameter(real) if isinstance(store[key], torch.nn.Parameter) else real
    example = node.meta["val"] = node.meta["val"].fake_mode.from_tensor(store[key], static_shapes=True)
    parts = []
    with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
        for index in (0, 1):
            parts.append(node.graph.call_function(torch.ops.aten.select.int, (node, -1, index)))
            parts[-1].meta["val"] = example.select(-1, index)
    return Pair(*parts)
