"""What today's PyTorch offers and ONNX does not, through a deploy on every backend."""

import enginesmith
import numpy as np
import pytest

from tests.conftest import CPU_AND_RTX

TOKENS = {
    "inputs": {"x": {"shape": ["batch", "time", 6]}},
    "dims": {"batch": {"min": 1, "opt": 2, "max": 3}, "time": {"min": 1, "opt": 4, "max": 7}},
}


def deployed(project, repair=None, **keys):
    project.assert_faithful(report := project.deploy(CPU_AND_RTX, **keys))
    assert repair is None or repair in {one.name for one in report.repairs}
    return report


def test_custom_operators_with_a_body_in_python(project):
    project.model("""
        import uuid
        HOME = "own" + uuid.uuid4().hex

        @torch.library.custom_op(f"{HOME}::halves", mutates_args=(), device_types="cpu")
        def halves(x: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
            return x[:, :3] * gain / len(x), x[:, 3:].tanh()

        @torch.library.custom_op(f"{HOME}::bump", mutates_args=["x"])
        def bump(x: torch.Tensor) -> None:
            x.add_(halves(x, 2.0)[0].repeat(1, 2))

        library = torch.library.Library(HOME, "FRAGMENT")
        library.define("cube(Tensor x) -> Tensor")
        library.impl("cube", lambda x: x**3, "CPU")

        class Model(nn.Module):
            def forward(self, x):
                bump(y := x * 2)
                return getattr(torch.ops, HOME).cube(y), halves(y, gain=3.0)
    """)
    deployed(project, "custom operator")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_flex_attention_with_a_block_mask_and_shared_heads(project):
    project.model("""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        compiled = torch.compile(flex_attention)

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.project, self.slopes = nn.Linear(6, 128), torch.tensor([0.1, 0.2, 0.4, 0.8])
            def forward(self, x):
                q, k, v = self.project(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
                mask = create_block_mask(lambda b, h, i, j: j < i, None, None, x.shape[1], x.shape[1], "cpu")
                return compiled(q, k, v, lambda s, b, h, i, j: s + self.slopes[h] * (j - i), mask, enable_gqa=True)
    """)
    with pytest.importorskip("torch").compiler.set_stance("force_eager"):
        deployed(project, "flex_attention", **TOKENS)


EXPERTS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.weights = nn.Linear(6, 7), nn.Parameter(torch.randn(7, 6, 6))
        def forward(self, x):
            x = x.flatten(0, 1)
            chosen = F.one_hot(self.router(x).argmax(-1), 7).T
            total, turns, seen = torch.zeros_like(x), x.new_zeros(1), []
            for number in {positions}:  # loop
                {first}
                if number == 7:
                    continue
                rows = torch.where(chosen[number])[0]
                total = total.index_add(0, rows, x[rows] @ self.weights[number])
                turns += number + 1
            return total, turns
"""


@pytest.mark.parametrize(
    ("positions", "first"),
    [("chosen.any(1).nonzero()", "number = number[0]"), ("torch.where(chosen.sum(1) > 0)[0].tolist()", "pass")],
)
def test_a_loop_over_the_chosen_experts_has_no_effect_for_the_others(project, positions, first):
    project.model(EXPERTS.format(positions=positions, first=first))
    deployed(project, "loop over nonzero()", **TOKENS)


@pytest.mark.parametrize(
    ("positions", "first", "why"),
    [
        ("chosen.any(1).nonzero().flatten()", "seen.append(number)", "changes more than tensors"),
        ("iter(chosen.any(1).nonzero().flatten())", "pass", "is not a plain `for` statement"),
    ],
)
def test_such_a_loop_is_refused_where_the_mask_cannot_decide(project, positions, first, why):
    project.model(EXPERTS.format(positions=positions, first=first))
    reason = project.deploy(**TOKENS, export={"routes": ["repaired"]}).reason
    assert f"{project.line('# loop')}: this loop over nonzero() {why}" in reason


GRADIENTS = {
    "second order": """
        slope = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0]
        return slope, torch.autograd.grad(slope[:, 0].sum(), x)[0]""",
    "saliency": """
        maps = F.max_pool2d(F.conv2d(x.view(-1, 1, 2, 3), self.kernel, padding=1).relu(), 2)
        (maps.flatten(1).softmax(1)[:, 0].sum() + (x[:, None] - x).square().sum(-1).add(1).sqrt().sum()).backward()
        return x.grad""",
    "torch.func": """
        return torch.func.grad(lambda y: self.net(y).square().sum())(x)""",
}


@pytest.mark.parametrize("body", GRADIENTS.values(), ids=GRADIENTS)
def test_gradients_inside_forward(project, body):
    project.model(f"""
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.LayerNorm(8), nn.Softplus(), nn.Linear(8, 1))
        self.kernel = nn.Parameter(torch.randn(4, 1, 3, 3))
    def forward(self, x):
        with torch.enable_grad():
            results = self.slopes(x.detach().requires_grad_())
        return torch.utils._pytree.tree_map(torch.detach, results)
    def slopes(self, x):{body}
    """)
    deployed(project, "gradient")


def test_sparse_matrices_stay_sparse(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                at = torch.randint(30000, (2, 50))
                self.register_buffer("huge", torch.sparse_coo_tensor(at % torch.tensor([[30000], [6]]), torch.rand(50), (30000, 30000)))
                self.rows = (torch.rand(6, 6) * torch.eye(6).roll(1, 0)).to_sparse_csr()
                self.columns = (torch.rand(4, 6) - 0.5).relu().to_sparse()
            def forward(self, x, edges):
                graph = torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (6, 6))
                far = torch.sparse.mm(self.huge, F.pad(x, (0, 29994)).T).sum(0)
                return far, self.rows @ x.T, x @ self.columns.t(), torch.spmm(graph, x.T), self.columns.to_dense() + x[0]
    """)  # noqa: E501
    inputs = {"x": {"shape": ["batch", 6]}, "edges": {"shape": [2, "count"], "dtype": "int64", "range": [0, 5]}}
    report = deployed(project, inputs=inputs, dims={"batch": {"min": 1, "max": 3}, "count": {"min": 1, "max": 9}})
    assert all(target.size_bytes < 1 << 24 for target in report.targets)


def test_bags_of_embeddings(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode=mode, padding_idx=0) for mode in ("sum", "mean", "max"))
                self.closed = nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True)
            def forward(self, ids):
                flat, starts = ids.flatten(), torch.tensor([0, 0, 1, 3])
                ends = torch.cat([starts, torch.full((1,), flat.shape[0])])
                return [(bag(ids), bag(flat, starts)) for bag in self.bags], self.closed(flat, ends, flat.float().cos())
    """)  # noqa: E501
    deployed(project, "embedding_bag", inputs={"ids": {"shape": ["batch", 3], "dtype": "int64", "range": [0, 8]}})


def test_bincount_has_a_fixed_length_only_where_that_is_certain(project):
    code = """
        class Model(nn.Module):
            def forward(self, x):
                return x.argmax(1).bincount(x[:, 0], {})  # count
    """
    project.model(code.format(6))
    assert deployed(project, "bincount").outputs[0].shape == [6]
    project.model(code.format(4))
    report = project.deploy(CPU_AND_RTX)
    for target in report.targets[:2]:
        engine = enginesmith.load(project.out / ("" if report.status == "passed" else "failed"), target.name)
        assert [len(engine({"x": np.eye(6)[[row]]})["output_0"]) for row in (0, 4, 5)] == [4, 5, 6]
    assert report.targets[2].status == "failed" and project.line("# count") in report.targets[2].reason


def test_more_than_eight_axes(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                cut = x.view(len(x), *[2] * 9, 3).permute(3, 0, 9, 1, 7, 5, 2, 8, 4, 10, 6)
                cut = (cut * cut.mean((2, 5), keepdim=True).sigmoid() + torch.arange(2)).transpose(0, 4)[..., 1:, 0]
                return torch.cat([cut, -cut], 3).unsqueeze(2).amax(6).flatten(3)
    """)
    deployed(project, "more than 8 axes", inputs={"x": {"shape": ["batch", 1536]}})


def test_factorisations_of_small_matrices(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                values, vectors = torch.linalg.eigh(x.view(-1, 2, 3) @ x.view(-1, 2, 3).mT + torch.eye(2))
                u, _, v = torch.svd(x[:, :4].view(-1, 2, 2) + 2 * torch.eye(2))
                return vectors / values.sqrt()[:, None] @ vectors.mT, u @ v.mT, torch.linalg.det(u @ v.mT)
    """)
    deployed(project, "linalg_eigh")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("torch.linalg.eigh(x.T @ x)[1][:, -1]", "eigh may give each vector with either sign"),
        ("torch.linalg.svdvals(x.T.matmul(x).repeat(3, 3))", "linalg_svdvals cannot be exported: ONNX lacks it"),
        ("torch.special.airy_ai(x)", "special_airy_ai cannot be exported: ONNX has no operator for it"),
    ],
)
def test_a_refusal_names_the_line_the_operator_and_a_way_out(project, step, words):
    project.model(f"""
        class Model(nn.Module):
            def forward(self, x):
                y = {step}  # step
                return y + 1
    """)
    reason = project.deploy().reason.splitlines()[0]
    assert f"{project.line('# step')}: {words}" in reason and ("model.until" in reason or "Fix the sign" in reason)


def test_folds_beside_other_moves(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.mix = nn.Parameter(torch.randn(2, 2, 3))
            def forward(self, x):
                length = 2 * x.shape[1] + 4
                wave = F.fold(x[:1].mT, (1, length), (1, 6), stride=(1, 2)).squeeze()
                up = F.conv_transpose1d(x[..., :2].mT, self.mix * x.mean(), stride=3, dilation=2, output_padding=2)
                return wave.roll(-(x.shape[1] // 2), 0).unfold(0, 3, 2), up, x.roll(15, 1), x.roll(-4)
    """)
    report = deployed(project, "roll", **TOKENS)
    assert "spread_the_input" in {finding.rewrite for finding in report.findings}


def test_forms_that_the_exporter_or_a_runtime_gets_wrong(project):
    project.model("""
        class Model(nn.Module):
            def forward(self, x):
                row, grid = x.sum(0), x.mean(0).view(2, 3)
                holes = torch.where(row > 0, torch.nan, row) * 2
                return (
                    holes.nan_to_num(), row.softmax(0), grid.index_add(0, torch.arange(2), grid.square()),
                    torch.atan2(x.relu(), x), F.scaled_dot_product_attention(x, x.cos(), x), torch.vstack([row, x]),
                    x.sort(stable=True, dim=1).values, torch.isin(x.argmax(1), torch.tensor([1, 4])), x.T.cov(correction=0),
                    (x * 1e-9 + 3e-9) * 1e9, torch.special.i1e(9 * x), torch.einsum("...i,i->", x, row),
                )
    """)  # noqa: E501
    findings = {(one.backend, one.op) for one in deployed(project).findings}
    assert {("openvino", "IsNaN"), ("tensorrt-rtx", "Softmax")} <= findings


ROUTINGS = {
    "skipped turn": """
        for number, expert in enumerate(self.experts):
            mask = chosen == number
            if not mask.any():
                continue
            total[mask] += expert(x[mask])
            if mask.sum() > 1:
                turns = turns * 2 + number""",
    "loop over nonzero()": """
        for number in chosen.unique():
            total[chosen == number] = self.experts[number](x[chosen == number])
            turns += 1""",
    "bincount": """
        order = chosen.argsort(stable=True)
        parts = x[order].split(chosen.bincount(minlength=6).tolist())
        total[order] = torch.cat([expert(part) for expert, part in zip(self.experts, parts)])""",
}


@pytest.mark.parametrize("repair", ROUTINGS)
def test_other_ways_to_choose_experts(project, repair):
    project.model(f"""
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(6))
    def forward(self, x):
        chosen, total, turns = x.argmax(1), torch.zeros_like(x), x.new_ones(1){ROUTINGS[repair]}
        return total, turns
    """)
    deployed(project, repair)


def test_an_operator_that_stands_for_an_onnx_node_is_not_traced_inline(project):
    project.model("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.gru = nn.GRU(6, 3, batch_first=True)
            def forward(self, x):
                return self.gru(x, torch.zeros(1, len(x), 3))
    """)
    project.assert_faithful(report := project.deploy(**TOKENS, export={"routes": ["repaired"]}))
    assert "custom operator" not in {one.name for one in report.repairs}
