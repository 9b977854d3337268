"""A small detector in the layout of YOLOv8, and what a user would write around it by hand."""

import numpy as np

NET = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.body = nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 32, 3, 2, 1)
            self.head = nn.Conv2d(32, 4 + 3, 1)
            cells = torch.stack(torch.meshgrid(torch.arange(8.0), torch.arange(6.0), indexing="xy"))
            self.register_buffer("centres", 8 * cells.flatten(1) + 4)

        def forward(self, x):
            y = self.head(self.body(self.stem(x - 0.5).relu()).relu()).flatten(2)
            return torch.cat([self.centres + 20 * y[:, :2], 18 + 20 * y[:, 2:4], (25 * y[:, 4:]).sigmoid()], 1)


    def decode(result):
        centre, size, scores = result.transpose(1, 2).split([2, 2, 3], -1)
        return torch.cat([centre - size / 2, centre + size / 2], -1), scores
"""
STEP = {"decode": "yolo", "min_score": 0.5, "iou": 0.3, "limit": 20}
KEYS = {
    "inputs": {"x": {"shape": ["batch", 3, 48, 64]}},
    "dims": {
        "batch": {"min": 1, "max": 3},
        "height": {"min": 20, "opt": 90, "max": 150},
        "width": {"min": 30, "opt": 160, "max": 200},
    },
    "wrap": {"before": "image", "after": {"detections": STEP}},
    "data": {"preprocess": {"letterbox": [48, 64], "antialias": False}},
}


def by_hand(project, frame):
    """With torch and torchvision: boxes in the frame's pixels, scores and labels."""
    import torch
    from torchvision.ops import batched_nms, box_convert

    height, width = frame.shape[:2]
    ratio = min(48 / height, 64 / width)
    size = np.array([round(width * ratio), round(height * ratio)])
    canvas, corner = np.full((48, 64, 3), 114, np.float32), (np.array([64, 48]) - size) // 2
    planes = torch.from_numpy(frame).permute(2, 0, 1)[None].float()
    planes = torch.nn.functional.interpolate(planes, size[::-1].tolist(), mode="bilinear")
    canvas[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]] = planes[0].permute(1, 2, 0)
    rows = torch.from_numpy(project.eager({"x": canvas.transpose(2, 0, 1)[None] / 255})[0][0].T)
    rows = rows[rows[:, 4:].amax(1) > STEP["min_score"]]
    boxes, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
    kept = batched_nms(boxes, scores, labels, STEP["iou"])[: STEP["limit"]]
    placed = (boxes[kept].numpy() - np.tile(corner, 2)) * np.tile([width, height] / size, 2)
    return placed.clip(0, [width, height] * 2), scores[kept].numpy(), labels[kept].numpy()
