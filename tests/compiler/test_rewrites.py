"""Each graph rewrite against PyTorch, on seeded random settings, with dynamic sizes."""

import dataclasses

import fuzz
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from enginesmith.backends.onnxruntime import driver as onnxruntime
from enginesmith.compiler.graphs import files, nodes, tidying
from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites import driver, folding
from enginesmith.compiler.support.checker import Checker
from enginesmith.config.targets import Target
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch.nn import functional as F

from tests.conftest import CPU_AND_RTX

seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
RULES = {rule.name: rule for rule in driver.built_in()}
small, flag = st.integers(1, 3), st.booleans()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def graph_of(steps, live, fixed=None, dynamic=(0,), opset=20):
    def port(name, x):
        shape = [f"{name}_{axis}" if axis in dynamic else size for axis, size in enumerate(x.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype), shape)

    constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in (fixed or {}).items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in steps[-1].output]
    graph = helper.make_graph(steps, "test", [port(*item) for item in live.items()], outputs, constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def run(model, live):
    driver.make_runnable(model)
    tidying.sweep(model)
    with files.temporary(model) as path:
        return list(onnxruntime.open_graph(path)({name: np.asarray(x) for name, x in live.items()}).values())


def rewritten(rule, op, live, fixed=None, order=None, outputs=1, dynamic=(0,), **attributes):
    step = helper.make_node(
        op, order or [*live, *(fixed or {})], [f"y{index}" for index in range(outputs)], **attributes
    )
    model = graph_of([step], live, fixed, dynamic)
    with Builder(model, node := model.graph[0]).arithmetic() as g:
        g.replace(node, RULES[rule].lower(g, node))
    results = run(model, live)
    return results[0] if outputs == 1 else results


def close(got, want, tolerance=2e-5):
    assert got.shape == tuple(want.shape)
    np.testing.assert_allclose(
        got, np.asarray(want), atol=tolerance * max(float(np.abs(np.asarray(want)).max()), 1), rtol=0
    )


def closed_for(backend, model):
    findings = driver.close_gaps(model, Checker(Target(backend=backend), trials=False), driver.built_in())
    assert findings and {finding.resolution for finding in findings} == {"rewritten"}, findings
    return model


@seeded
@given(
    st.tuples(small, small),
    st.tuples(small, small),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.tuples(small, small),
    flag,
)
def test_col2im(kernel, stride, padding, dilation, sized_at_run_time):
    columns = F.unfold(normal(2, 2, 8, 9), kernel, dilation, padding, stride)
    size, block = {"size": np.array([8, 9])}, {"block": np.array(kernel)}
    live, fixed = ({"x": columns} | size, block) if sized_at_run_time else ({"x": columns}, size | block)
    options = {"strides": stride, "dilations": dilation, "pads": padding * 2, "dynamic": (2,)}
    for form in ("fold_as_transposed_convolution", "fold_by_scattering"):
        wanted = F.fold(columns, (8, 9), kernel, dilation, padding, stride)
        close(rewritten(form, "Col2Im", live, fixed, **options), wanted)


@pytest.mark.parametrize("fault", ["wrong", "unbuildable"])
def test_the_next_form_gets_its_turn(project, monkeypatch, fault):
    def spoilt(g, node, sound=RULES["fold_as_transposed_convolution"].lower):
        folded = sound(g, node)
        if fault == "wrong":
            return folded * 1.01
        one = g.slice(g.Reshape(folded, [-1]), 0, 0, 1)
        twice = g.ScatterElements(g.constant([0.0]), [0, 0], g.reshape(g.Concat(one, one, axis=0), [2]))
        return folded + (twice - one)  # TensorRT wants no more indices than elements

    rule = dataclasses.replace(RULES["fold_as_transposed_convolution"], lower=spoilt)
    monkeypatch.setattr(folding, rule.name, rule)
    project.pool = fuzz.InProcess()
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                return F.fold(x.view(-1, 2, 3), (1, 4), (1, 2))
    """)
    project.assert_faithful(report := project.deploy(["tensorrt-rtx"], speed_passes=False))
    assert [finding.rewrite for finding in report.findings] == ["fold_by_scattering"]


def test_a_vendors_error_names_the_line(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                y = x.tanh().cumsum(1)
                y = y[0, :2].scatter(0, torch.tensor([1, 1, 1]), y.sum().expand(3))  # sized
                return y.exp().sum()
    """)
    reason = project.deploy(["tensorrt-rtx"]).reason
    assert f"{project.line('# sized')}: tensorrt-rtx cannot take it" in reason and "model.until" in reason


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("rank", "mode"), [(2, "linear"), (2, "nearest"), (2, "cubic"), (3, "linear"), (3, "nearest")])
@settings(seeded, max_examples=4)
@given(st.integers(1, 6), flag)
def test_grid_sample(rank, mode, padding, side, aligned):
    x, grid = normal(2, 3, *[side + axis for axis in range(rank)]), 1.5 * normal(2, *[4] * rank, rank)
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned, "dynamic": (0, 2)}
    want = F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", padding, aligned)
    close(rewritten("sample_by_gathering", "GridSample", {"x": x, "grid": grid}, **options), want)


@seeded
@given(st.lists(st.integers(2, 5), min_size=2, max_size=3), flag)
def test_affine_grid(sides, aligned):
    theta, size = normal(2, len(sides), len(sides) + 1), [2, 1, *sides]
    got = rewritten(
        "grid_by_product", "AffineGrid", {"theta": theta, "size": np.array(size)}, dynamic=(), align_corners=aligned
    )
    close(got, F.affine_grid(theta, size, aligned))


@seeded
@given(small, small, st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2]), st.sampled_from([1, 2]))
def test_deform_conv(kernel, stride, padding, dilation, groups, offset_groups):
    x, weight, bias = normal(2, 4, 7, 8), normal(6, 4 // groups, kernel, 2), normal(6)
    outer = F.conv2d(x, weight, None, stride, padding, dilation, groups).shape[2:]
    offset, mask = 2 * normal(2, offset_groups * kernel * 4, *outer), normal(2, offset_groups * kernel * 2, *outer)
    options = {
        "strides": [stride] * 2,
        "pads": [padding] * 4,
        "dilations": [dilation] * 2,
        "group": groups,
        "offset_group": offset_groups,
    }
    got = rewritten(
        "deform_by_sampling",
        "DeformConv",
        {"x": x, "o": offset, "m": mask},
        {"w": weight, "b": bias},
        list("xwobm"),
        dynamic=(0, 2),
        **options,
    )
    close(got, torchvision.ops.deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask))


@seeded
@given(st.sampled_from(["linear", "cubic"]), st.integers(2, 20), st.integers(2, 20), flag, flag)
def test_resize(mode, height, width, antialias, aligned):
    x, aligned = normal(1, 2, 9, 13), aligned and not antialias
    options = {
        "mode": mode,
        "antialias": antialias,
        "exclude_outside": antialias,
        "cubic_coeff_a": -0.5 if antialias else -0.75,
    }
    options["coordinate_transformation_mode"] = "align_corners" if aligned else "half_pixel"
    got = rewritten(
        "resize_by_matrices",
        "Resize",
        {"x": x},
        {"s": np.array([1, 2, height, width])},
        ["x", "", "", "s"],
        dynamic=(2, 3),
        **options,
    )
    close(got, F.interpolate(x, (height, width), mode=f"bi{mode}", align_corners=aligned, antialias=antialias))


@seeded
@given(st.one_of(*(st.lists(st.integers(low, 4 + low), min_size=4, max_size=4) for low in (0, -1))))
def test_wrap_padding(pads):
    x, (left, right, top, bottom) = normal(2, 2, 4, 5), pads
    got = rewritten(
        "pad_by_gathering",
        "Pad",
        {"x": x},
        {"p": np.array([0, 0, top, left, 0, 0, bottom, right])},
        dynamic=(0, 3),
        mode="wrap",
    )
    close(got, F.pad(x, pads, mode="circular"))


@seeded
@given(st.integers(2, 4), small, st.integers(0, 1), st.integers(1, 2), flag)
def test_max_pool_with_indices_and_ties(kernel, stride, padding, dilation, ceil):
    x = normal(2, 2, 8, 9).round()
    options = {
        "kernel_shape": [kernel] * 2,
        "strides": [stride] * 2,
        "pads": [padding] * 4,
        "dilations": [dilation] * 2,
        "ceil_mode": ceil,
    }
    values, where = rewritten("max_pool_by_gathering", "MaxPool", {"x": x}, outputs=2, dynamic=(0, 3), **options)
    want, positions = F.max_pool2d(x, kernel, stride, padding, dilation, ceil, return_indices=True)
    close(values, want, 0)
    np.testing.assert_array_equal(where % 72, positions)


@seeded
@given(st.integers(2, 4), small, st.integers(0, 1), flag, flag)
def test_average_pool(kernel, stride, padding, ceil, with_padding):
    x = normal(2, 2, 7, 9)
    options = {
        "kernel_shape": [kernel] * 2,
        "strides": [stride] * 2,
        "pads": [padding] * 4,
        "ceil_mode": ceil,
        "count_include_pad": with_padding,
    }
    close(
        rewritten("pool_by_gathering", "AveragePool", {"x": x}, dynamic=(0, 2), **options),
        F.avg_pool2d(x, kernel, stride, padding, ceil, with_padding),
    )


@seeded
@given(small)
def test_max_unpool(kernel):
    pooled, where = F.max_pool2d(normal(2, 2, 6, 12), kernel, return_indices=True)
    flat = where + 72 * torch.arange(4).reshape(2, 2, 1, 1)
    got = rewritten(
        "unpool_by_scattering", "MaxUnpool", {"x": pooled, "i": flat}, kernel_shape=[kernel] * 2, strides=[kernel] * 2
    )
    close(got, F.max_unpool2d(pooled, where, kernel), 0)


@seeded
@given(st.integers(0, 2), flag, st.integers(1, 4), st.sampled_from([0.5, 1.0]))
def test_roi_align(ratio, aligned, bins, scale):
    x, corners, owners = normal(2, 3, 12, 11), 4 * normal(5, 2) + 3, torch.tensor([0, 1, 1, 0, 1])
    boxes = torch.cat([corners, corners + 9 * normal(2, 5).abs().T + 0.1], 1)
    options = {"output_height": bins, "output_width": 2, "sampling_ratio": ratio, "spatial_scale": scale}
    options["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    want = torchvision.ops.roi_align(x, torch.cat([owners[:, None], boxes], 1), (bins, 2), scale, ratio, aligned)
    close(rewritten("roi_align_by_matrices", "RoiAlign", {"x": x, "b": boxes, "o": owners}, **options), want)


@pytest.mark.parametrize(("reduction", "name"), [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")])
@settings(seeded, max_examples=6)
@given(st.integers(0, 1), st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_scatters_with_repeated_indices(reduction, name, axis, cells):
    data, cells = normal(4, 4), torch.tensor(cells)
    updates, index = normal(len(cells), 4), cells[:, None].expand(-1, 4)
    got = rewritten(
        "scatter_rows_in_rounds", "ScatterND", {"x": data, "i": cells[:, None] - 4, "u": updates}, reduction=reduction
    )
    close(got, data.scatter_reduce(0, index, updates, name))
    index, updates = index.transpose(0, axis).contiguous(), updates.transpose(0, axis).contiguous()
    got = rewritten(
        "scatter_elements_in_rounds",
        "ScatterElements",
        {"x": data, "i": index, "u": updates},
        reduction=reduction,
        axis=axis,
    )
    close(got, data.scatter_reduce(axis, index, updates, name))


@seeded
@given(st.integers(2, 12), st.integers(1, 2), st.sampled_from(["fft", "ifft", "rfft"]))
def test_dft(length, axis, kind):
    x = normal(2, 7, 8, 1 if kind == "rfft" else 2)
    got = rewritten(
        "dft_by_matrices",
        "DFT",
        {"x": x},
        {"n": np.array(length), "a": np.array(axis)},
        dynamic=(0, 1),
        inverse=kind == "ifft",
        onesided=kind == "rfft",
    )
    close(
        got,
        torch.view_as_real(
            getattr(torch.fft, kind)(x[..., 0] if kind == "rfft" else torch.view_as_complex(x), length, axis)
        ),
    )


@seeded
@given(st.integers(1, 6))
def test_determinant_of_regular_singular_and_pivoting_matrices(order):
    x = torch.cat([normal(3, order, order), torch.ones(1, order, order), torch.eye(order).flip(0)[None]])
    close(rewritten("determinant_by_elimination", "Det", {"x": x}), torch.linalg.det(x))


@pytest.mark.parametrize("op", ["And", "Or", "Xor"])
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
@settings(seeded, max_examples=4)
@given(st.integers(0, 99))
def test_bitwise(op, dtype, seed):
    a, b = np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 40), dtype, endpoint=True)
    model = closed_for(
        "tensorrt",
        graph_of(
            [helper.make_node(f"Bitwise{op}", ["a", "b"], ["c"]), helper.make_node("BitwiseNot", ["c"], ["y"])],
            {"a": a, "b": b},
        ),
    )
    want = ~getattr(torch, f"bitwise_{op.lower()}")(torch.from_numpy(a), torch.from_numpy(b))
    np.testing.assert_array_equal(run(model, {"a": a, "b": b})[0], want)


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
@settings(seeded, max_examples=5)
@given(st.integers(0, 99))
def test_uint8_wraps_round(backend, seed):
    a, b = np.random.default_rng(seed).integers(0, 256, (2, 30), np.uint8)
    steps = [
        helper.make_node(op, names.split(), [out])
        for op, names, out in (("Sub", "a b", "c"), ("Mul", "c b", "d"), ("Max", "d a", "y"))
    ]
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    np.testing.assert_array_equal(
        run(closed_for(backend, graph_of(steps, {"a": a, "b": b})), {"a": a, "b": b})[0], torch.maximum((x - y) * y, x)
    )


@seeded
@given(small)
def test_float64_keeps_its_type_at_the_edges(kernel):
    x, weight = normal(2, 2, 5).double(), normal(3, 2, kernel).double()
    model = graph_of(
        [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Softplus", ["c"], ["y"])],
        {"x": x},
        {"w": weight},
    )
    (got,) = run(closed_for("onnxruntime", model), {"x": x})
    assert got.dtype == np.float64
    close(got, F.softplus(F.conv1d(x, weight)))


@seeded
@given(st.integers(1, 4), st.integers(-2, 1))
def test_sequences(width, index):
    x = normal(2, 7)
    steps = [
        helper.make_node("SplitToSequence", ["x", "width"], ["s"], axis=1),
        helper.make_node("SequenceAt", ["s", "index"], ["one"]),
        helper.make_node("SequenceInsert", ["s", "one"], ["more"]),
        helper.make_node("ConcatFromSequence", ["more"], ["y"], axis=1),
    ]
    model = closed_for("tensorrt-rtx", graph_of(steps, {"x": x}, {"width": np.array(width), "index": np.array(index)}))
    close(run(model, {"x": x})[0], torch.cat([x, x.split(width, 1)[index]], 1), 0)


@settings(seeded, max_examples=4)
@given(st.integers(3841, 9000), flag)
def test_top_k_past_the_limit(count, largest):
    x = torch.randperm(9000, generator=torch.Generator().manual_seed(count)).float()[None]
    values, where = rewritten("top_k_in_rounds", "TopK", {"x": x}, {"k": np.array([count])}, outputs=2, largest=largest)
    np.testing.assert_array_equal(where, x.topk(count, largest=largest).indices)
    close(values, x.topk(count, largest=largest).values, 0)


@seeded
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_lstm_with_lengths(lengths):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(3, 2, bidirectional=True).requires_grad_(False), normal(5, len(lengths), 3)

    def stacked(name):
        return torch.stack(
            [
                getattr(lstm, f"{name}_l0{way}").unflatten(0, (4, 2))[[0, 3, 1, 2]].flatten(0, 1)
                for way in ("", "_reverse")
            ]
        )

    fixed = {
        "w": stacked("weight_ih"),
        "r": stacked("weight_hh"),
        "b": torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1),
    }
    live = {"x": x, "n": np.array(lengths, np.int32)}
    steps, hidden, cell = rewritten(
        "recur_without_lengths", "LSTM", live, fixed, list("xwrbn"), 3, hidden_size=2, direction="bidirectional"
    )
    packed, state = lstm(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    close(
        steps.transpose(0, 2, 1, 3).reshape(5, -1, 4), torch.nn.utils.rnn.pad_packed_sequence(packed, total_length=5)[0]
    )
    close(np.stack([hidden, cell]), torch.stack(state))


@seeded
@given(st.lists(st.integers(0, 2), min_size=1, max_size=2, unique=True))
def test_an_attribute_of_an_older_opset(axes):
    x = normal(2, 3, 4)
    model = graph_of([helper.make_node("ReduceMax", ["x"], ["y"], axes=axes)], {"x": x}, opset=18)
    close(run(closed_for("openvino", model), {"x": x})[0], x.amax(axes, keepdim=True), 0)


def test_the_standards_own_definition_serves_where_we_have_none():
    x = normal(2, 5)
    model = graph_of(
        [helper.make_node("LayerNormalization", ["x", "s"], ["y", "mean", "spread"])], {"x": x}, {"s": torch.ones(5)}
    )
    result, mean, _ = run(closed_for("tensorrt", model), {"x": x})
    assert "LayerNormalization" not in {node.op_type for node in nodes.walk(model)}
    close(result, F.layer_norm(x, [5]))
    close(mean, x.mean(1, keepdim=True))


@seeded
@given(st.sampled_from(["B I d, B J d -> B I J", "bID,bjD", "...Ii,...Ji->...JI"]))
def test_einsum_in_upper_case(equation):
    a, b = normal(2, 3, 4), normal(2, 5, 4)
    close(
        rewritten("einsum_in_lower_case", "Einsum", {"a": a, "b": b}, equation=equation), torch.einsum(equation, a, b)
    )


def test_a_rewrite_says_why_it_declines():
    with pytest.raises(Decline, match="up to 32"):
        rewritten("determinant_by_elimination", "Det", {"x": normal(1, 40, 40)})


def test_a_strided_and_dilated_transposed_convolution_builds_everywhere(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.up = nn.ConvTranspose2d(2, 3, 3, stride=(2, 1), dilation=(1, 2), padding=1, output_padding=(1, 0))
            def forward(self, x):
                return self.up(x)
    """)
    report = project.deploy(CPU_AND_RTX, inputs={"x": {"shape": ["batch", 2, 4, 5]}})
    project.assert_faithful(report)
    assert [(one.backend, one.rewrite) for one in report.findings] == [("tensorrt-rtx", "spread_the_kernel")]
