"""Take a deployed detector's mAP with pycocotools used directly, and set it beside the report's.

python scripts/coco_map.py build/detr IMAGES LABELS [--names data.yaml]

IMAGES and LABELS are the config's evaluation set: COCO JSON, or a folder of YOLO text files, whose classes --names
names. The engines take frames. They run through `enginesmith.load`, and nothing of the data stage is used.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from pathlib import Path
from typing import Any

import enginesmith
import numpy as np
import yaml
from enginesmith.runtime.engine import read_report
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def from_yolo(images: Path, labels: Path, names: dict[int, str]) -> Any:
    coco, entries, boxes = COCO(), list[Any](), list[Any]()
    for number, path in enumerate(sorted(images.glob("*.jpg"))):
        entries.append({"id": number, "file_name": path.name})
        size, file = Image.open(path).size, labels / f"{path.stem}.txt"
        for line in file.read_text().splitlines() if file.exists() else ():
            x, y, w, h = np.array(line.split()[1:], float) * (*size, *size)
            box = {"category_id": int(line.split()[0]), "bbox": [x - w / 2, y - h / 2, w, h], "area": w * h}
            boxes.append({"id": len(boxes) + 1, "image_id": number, "iscrowd": 0} | box)
    categories = [{"id": number, "name": name} for number, name in names.items()]
    coco.dataset = {"images": entries, "annotations": boxes, "categories": categories}
    coco.createIndex()
    return coco


def direct(engine: Any, images: Path, truth: Any, names: list[str]) -> dict[str, float]:
    ids, rows = {one["name"]: number for number, one in truth.cats.items()}, []
    for number, entry in truth.imgs.items():
        found = engine({"image": np.asarray(Image.open(images / entry["file_name"]).convert("RGB"))[None]})
        boxes = found["boxes"][0, : found["count"][0]].astype(float)
        for box, score, label in zip(boxes, found["scores"][0], found["labels"][0]):
            if names[label] in ids:
                rows.append([number, *box[:2], *(box[2:] - box[:2]), score, ids[names[label]]])
    evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(("map", "map50"), evaluation.stats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("folder", "images", "labels", "--names"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    report, gaps = read_report(args.folder), []
    names = yaml.safe_load(args.names.read_text())["names"] if args.names else report.classes
    names = names if isinstance(names, dict) else dict(enumerate(names))
    for target in (target for target in report.targets if target.status == "verified"):
        with contextlib.redirect_stdout(io.StringIO()), enginesmith.load(args.folder, target.name) as engine:
            truth = from_yolo(args.images, args.labels, names) if args.labels.is_dir() else COCO(args.labels)
            theirs = direct(engine, args.images, truth, report.classes)[target.accuracy.metric]
        gaps.append(abs(theirs - (ours := target.accuracy.engine or 0)))
        print(f"{target.name}: {target.accuracy.metric} is {ours:.6f} in the report and {theirs:.6f} by pycocotools")
    sys.exit(0 if max(gaps, default=1) <= 1e-4 else 1)


if __name__ == "__main__":
    main()
