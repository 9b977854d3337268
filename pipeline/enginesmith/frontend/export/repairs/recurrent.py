"""RNNs over a dynamic length or packed sequences, written straight as ONNX's own recurrent operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import rnn

from enginesmith.frontend.export.repairs.session import Session

# For each ONNX operator, where its gates sit among PyTorch's.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


@dataclass
class _Packed:
    """Stands for a PackedSequence: the padded steps, time first, and each sequence's length."""

    steps: Any
    lengths: Any


def repair(session: Session) -> None:
    def pack(_: Any, input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> _Packed:
        session.note("packed sequence", "the lengths go to the recurrent operator, which takes the padded batch")
        return _Packed(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths))

    def unpack(
        _: Any, sequence: _Packed, batch_first: bool = False, padding_value: float = 0, total_length: Any = None
    ) -> Any:
        steps, lengths = sequence.steps, sequence.lengths
        times = torch.arange(lengths.max().item() if total_length is None else total_length)
        steps = steps.index_select(0, times.clamp(max=steps.shape[0] - 1))
        past = (times[:, None] >= lengths).reshape(*steps.shape[:2], *[1] * (steps.ndim - 2))
        steps = steps.masked_fill(past, padding_value)
        return steps.transpose(0, 1) if batch_first else steps, lengths.long()

    def replacing(original: Any) -> Any:
        def forward(module: Any, input: Any, hx: Any = None) -> Any:
            if module.proj_size or (torch.is_tensor(input) and input.ndim != 3):
                return original(module, input, hx)
            session.note("recurrent layer", f"{type(module).__name__} became ONNX's own operator, for any length")
            if isinstance(input, _Packed):
                steps, state = _layers(module, input.steps, hx, input.lengths.int())
                return _Packed(steps, input.lengths), state
            steps, state = _layers(module, input.transpose(0, 1) if module.batch_first else input, hx, None)
            return steps.transpose(0, 1) if module.batch_first else steps, state

        return forward

    for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
        session.patch(kind, "forward", replacing(kind.forward))
    session.on_call([rnn.pack_padded_sequence], pack)
    session.on_call([rnn.pad_packed_sequence], unpack)


def _layers(module: Any, steps: Any, given: Any, lengths: Any) -> tuple[Any, Any]:
    op = module.mode.partition("_")[0]
    suffixes, hidden = ["", "_reverse"][: 1 + module.bidirectional], module.hidden_size
    ways, (length, batch, _) = len(suffixes), steps.shape
    initial = [None] * (2 if op == "LSTM" else 1) if given is None else list(given) if op == "LSTM" else [given]
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "bidirectional" if ways == 2 else "forward"}
    if module.mode == "GRU":
        attributes["linear_before_reset"] = 1
    if module.mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * ways

    def gates(name: str) -> Any:
        each = (getattr(module, f"{name}{suffix}") for suffix in suffixes)
        blocks = [weights[gate * hidden : (gate + 1) * hidden] for weights in each for gate in _GATES[op]]
        return torch.cat(blocks).unflatten(0, (ways, -1))

    finals = []
    for layer in range(module.num_layers):
        bias = torch.cat([gates(f"bias_ih_l{layer}"), gates(f"bias_hh_l{layer}")], 1) if module.bias else None
        states = [None if state is None else state[layer * ways : (layer + 1) * ways] for state in initial]
        steps, *final = torch.onnx.ops.symbolic_multi_out(
            op,
            [steps, gates(f"weight_ih_l{layer}"), gates(f"weight_hh_l{layer}"), bias, lengths, *states],
            attributes,
            dtypes=[steps.dtype] * (1 + len(states)),
            shapes=[[length, ways, batch, hidden], *[[ways, batch, hidden]] * len(states)],
        )
        steps = steps.permute(0, 2, 1, 3).reshape(length, batch, ways * hidden)
        finals.append(final)
    state = tuple(torch.cat(parts) for parts in zip(*finals))
    return steps, state if op == "LSTM" else state[0]
