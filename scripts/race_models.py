"""The race's models that no hub of ours has. Their weights are seeded random numbers."""

from __future__ import annotations

import itertools

import torch
from torch import nn
from torch.nn import functional as F


def _twice(given: int, made: int) -> nn.Module:
    steps = ((nn.Conv2d(one, made, 3, 1, 1, bias=False), nn.BatchNorm2d(made), nn.ReLU()) for one in (given, made))
    return nn.Sequential(*itertools.chain(*steps))


class UNet(nn.Module):
    """Four halvings, and a decoder that upsamples by the nearest pixel and joins the encoder's maps."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(_twice, itertools.pairwise((3, *widths))))
        self.up = nn.ModuleList(_twice(deep + skip, skip) for deep, skip in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1]):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1))
        return self.head(x)


def _awake(model: nn.Module, size: int) -> nn.Module:
    """With the statistics of one batch in its norms, or the signal would die on its way."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum, norm.weight.data[:] = 1.0, 0.5
        nn.init.uniform_(norm.bias, 0, 0.5)
    with torch.no_grad():
        model.train()(torch.randn(2, 3, size, size))
    return model.eval()


def unet() -> nn.Module:
    torch.manual_seed(0)
    return _awake(UNet(), 64)


def yolo11n() -> nn.Module:
    """As ultralytics' own exporter prepares it. Install that package to race this model."""
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = _awake(DetectionModel("yolo11n.yaml", verbose=False), 256).fuse(verbose=False)
    head = model.model[-1]
    head.export, head.dynamic, head.format = True, True, "onnx"
    return model
