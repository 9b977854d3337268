"""Bitwise operators in plain integer arithmetic, a byte at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.compiler.graphs import nodes
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import rewrite

_FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}


@rewrite("BitwiseNot")
def complement(g: Builder, node: ir.Node) -> Any:
    x = node.inputs[0]
    return (-1 if x.dtype.is_signed() else np.iinfo(x.dtype.numpy()).max) - x


@rewrite(*_FUNCTIONS)
def bitwise_by_table(g: Builder, node: ir.Node) -> Any:
    a, b = sorted(node.inputs, key=nodes.is_constant)
    dtype, mask = a.dtype, nodes.constant(b) if node.op_type == "BitwiseAnd" else None
    if dtype.itemsize < 4 or not dtype.is_signed():
        wide = ir.DataType.INT32 if dtype.itemsize < 4 else ir.DataType.INT64
        return g.narrow(g.op(node.op_type, g.widen(a, wide), g.widen(b, wide)), dtype)
    if mask is not None and ((mask >= 0) & (mask < 2**30) & (mask & (mask + 1) == 0)).all():
        return g.Mod(a, g.constant(np.asarray(mask + 1)))
    byte = np.arange(256)
    table = _FUNCTIONS[node.op_type](byte[:, None], byte).reshape(-1)
    unsigned, signed = g.constant(table, dtype), g.constant(table.astype(np.int8), dtype)
    total = g.constant(0, dtype)
    for position in range(dtype.bitwidth // 8):
        low_a, low_b = g.Mod(a, 256), g.Mod(b, 256)
        part = g.Gather(signed if position == dtype.bitwidth // 8 - 1 else unsigned, low_a * 256 + low_b)
        total, a, b = total + part * 256**position, (a - low_a) / 256, (b - low_b) / 256
    return total


@rewrite("BitShift")
def shift_by_arithmetic(g: Builder, node: ir.Node) -> Any:
    dtype, wide = node.inputs[0].dtype, ir.DataType.INT64
    if dtype.bitwidth > 16:
        raise Decline("only 8 and 16 bits are covered")
    x, by = (g.widen(value, wide) for value in node.inputs)
    power = g.Gather(g.constant(2 ** np.arange(dtype.bitwidth + 1)), g.Min(by, dtype.bitwidth))
    shifted = g.Mod(x * power, 2**dtype.bitwidth) if nodes.attribute(node, "direction") == "LEFT" else x / power
    return g.narrow(shifted, dtype)
