"""torchvision's batched NMS picks a method by the number of boxes, which depends on the data."""

from __future__ import annotations

import sys
from typing import Any

import torch

from enginesmith.frontend.export.repairs.session import Session


def repair(session: Session) -> None:
    if (ops := sys.modules.get("torchvision.ops")) is None:
        return

    def batched_nms(_: Any, boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
        session.note("batched NMS", "each class's boxes were moved apart, for one NMS over all")
        span = torch.cat([boxes.flatten().abs(), boxes.new_zeros(1)]).max() + 1  # the zero serves when there is no box
        signed = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).min() < 0
        shifts = idxs.to(boxes.dtype) * torch.where(signed, 2 * span, span)
        return torch.ops.torchvision.nms(boxes + shifts[:, None], scores, iou_threshold)

    session.on_call([ops.batched_nms], batched_nms)
