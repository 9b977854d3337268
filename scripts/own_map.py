"""A detector's mAP through its makers' own PyTorch pipeline, with nothing of Enginesmith, to set beside a report's.

python scripts/own_map.py IMAGES YOLO_LABELS NAMES.yaml hf:facebook/detr-resnet-50
python scripts/own_map.py IMAGES YOLO_LABELS NAMES.yaml /src/FastestDet      (this needs OpenCV)
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from coco_map import direct, from_yolo


def answer(boxes: Any, scores: Any, labels: Any, height: int, width: int) -> dict[str, Any]:
    """The best 100, clipped to the photograph as COCO's own boxes are."""
    best = np.argsort(-np.asarray(scores), kind="stable")[:100]
    found = {"boxes": np.asarray(boxes).clip(0, [width, height] * 2), "scores": scores, "labels": labels}
    return {name: np.asarray(x)[None, best] for name, x in found.items()} | {"count": [len(best)]}


def of_transformers(name: str) -> tuple[Any, list[str]]:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()

    def run(inputs: dict[str, np.ndarray]) -> dict[str, Any]:
        size, outputs = inputs["image"].shape[1:3], model(**processor(inputs["image"][0].copy(), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[size])
        return answer(found["boxes"], found["scores"], found["labels"], *size)

    return run, [name for _, name in sorted(model.config.id2label.items())]


def of_fastestdet(folder: Path, names: list[str]) -> tuple[Any, list[str]]:
    sys.path.insert(0, str(folder))
    import cv2
    from module.detector import Detector
    from utils.tool import handle_preds

    model = Detector(len(names), True).eval()
    model.load_state_dict(torch.load(next(folder.glob("weights/*.pth")), "cpu"))

    def run(inputs: dict[str, np.ndarray]) -> dict[str, Any]:
        height, width = inputs["image"].shape[1:3]
        pixels = torch.from_numpy(cv2.resize(inputs["image"][0, ..., ::-1].copy(), (352, 352)))
        rows = handle_preds(model(pixels.permute(2, 0, 1)[None] / 255), "cpu", 0.001)[0].reshape(-1, 6).numpy()
        return answer(rows[:, :4] * ([width, height] * 2), rows[:, 4], rows[:, 5].astype(int), height, width)

    return run, names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("images", "labels", "names"):
        parser.add_argument(name, type=Path)
    parser.add_argument("model")
    args = parser.parse_args()
    names = yaml.safe_load(args.names.read_text())["names"]
    hub, _, name = args.model.partition(":")
    run, classes = of_transformers(name) if hub == "hf" else of_fastestdet(Path(args.model), list(names.values()))
    with torch.no_grad():
        print(direct(run, args.images, from_yolo(args.images, args.labels, names), classes))


if __name__ == "__main__":
    main()
