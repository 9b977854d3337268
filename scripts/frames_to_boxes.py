"""Race a wrapped YOLO11n against Ultralytics' own OpenVINO export in its own predictor, from a 720p frame to boxes.

python scripts/frames_to_boxes.py [--checkpoint yolo11n.pt] [--seconds 60]

It needs `pip install ultralytics`, whose sample photograph of 1280 x 720 is the frame. Both sides compute in FP32, with
the same network input and thresholds, and each starts from a decoded frame in the channel order that it takes. Ours is
the config that `init` writes, with the target's `dims` of each row; their export takes a batch of 1. The contestants
take turns in one shuffled race, and a figure is the median ratio within a round. `noise` is their predictor against a
second one.

`same` counts the boxes that both find in the frame made of 2 x 2 blocks, which halves exactly. `rounded` is for the
frame itself: OpenCV rounds the halved pixels to 8 bits and the engine does not, which random weights feel.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import shutil
from pathlib import Path
from typing import Any

import enginesmith
import numpy as np
import torch
from enginesmith.cli import init
from enginesmith.core import host
from enginesmith.frontend.sources.ultralytics import QUIET
from enginesmith.measure import racing
from PIL import Image
from torchvision.ops import box_iou

SIZES = ((640, 640), (384, 640))
ONE = {"batch": {"min": 1, "max": 1}}
NARROWED = {
    "any frame, batch 1": ONE,
    "720p, batch 1": ONE | {"height": {"min": 720, "max": 720}, "width": {"min": 1280, "max": 1280}},
    "any frame, batch 1 to 2": {},
}
CANDIDATES = 100  # a trained model has about ten for each thing in a photograph
COLUMNS = ("input", "ours takes", "theirs, ms", "ours, ms", "speed", "at least", "noise", "rounds", "same", "rounded")


def random_checkpoint(path: Path, frame: Any) -> None:
    """Random weights, with statistics from the frame, and a head that scores `CANDIDATES` boxes from 0.25 to 0.9."""
    from ultralytics import YOLO
    from ultralytics.data.augment import LetterBox

    torch.manual_seed(0)
    model: Any = (whole := YOLO("yolo11n.yaml")).model
    pixels = torch.from_numpy(LetterBox(SIZES[0])(image=frame)).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
                layer.weight.fill_(0.3)  # at 1, a random network turns one grey level into other boxes
        model.train()(pixels)
        last = [branch[-1] for branch in model.eval().model[-1].cv3]
        for layer in last:
            layer.bias.zero_()
        best = model(pixels)[0][0, 4:].amax(0).logit().topk(CANDIDATES + 1).values
        low, high = torch.tensor([0.25, 0.9]).logit()
        gain = (high - low) / (best[0] - best[-2:].mean())
        for layer in last:
            layer.weight *= gain
            layer.bias += high - gain * best[0]
    whole.save(path)


def theirs(checkpoint: Path, size: tuple[int, int]) -> Any:
    from ultralytics import YOLO

    copy = checkpoint.with_name(f"theirs{size[0]}.pt")
    if not (exported := copy.with_name(f"{copy.stem}_openvino_model")).exists():
        YOLO(shutil.copyfile(checkpoint, copy)).export(format="openvino", imgsz=size)
    return functools.partial(YOLO(exported, task="detect").predict, imgsz=size, verbose=False)


def ours(checkpoint: Path, size: tuple[int, int]) -> list[Any]:
    """An engine for each of `NARROWED`."""
    targets = [{"name": f"t{at}", "backend": "openvino", "dims": dims} for at, dims in enumerate(NARROWED.values())]
    if not (config := checkpoint.with_suffix(".yaml")).exists():
        init.run(str(checkpoint), config, verbose=False)
    if not (out := checkpoint.with_name(f"ours{size[0]}")).joinpath("report.json").exists():
        settings = [f"data.preprocess.letterbox={list(size)}", f"targets={json.dumps(targets)}", "benchmark=false"]
        enginesmith.deploy(config, out, overrides=settings)
    return [enginesmith.load(out, str(target["name"])) for target in targets]


def alike(result: Any, found: dict[str, Any]) -> str:
    """How many of their boxes we have: with the same class, an overlap of 0.95, and a score within 0.01."""
    count, other = int(found["count"][0]), result.boxes
    boxes, scores, labels = (torch.from_numpy(found[name][0, :count]) for name in ("boxes", "scores", "labels"))
    near = (box_iou(other.xyxy, boxes) > 0.95) | ((other.xyxy[:, None] - boxes).abs().amax(2) < 1)  # clipped to a line
    same = near & (other.cls[:, None] == labels) & ((other.conf[:, None] - scores).abs() < 0.01)
    return f"{int(same.any(1).sum())} of {len(other)} (ours: {count})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, help="default: random weights")
    parser.add_argument("--work", type=Path, default=Path("build/frames_to_boxes"), help="what is there is reused")
    parser.add_argument("--seconds", type=float, default=60, help="of the race; 0 only builds and compares")
    args = parser.parse_args()
    os.environ.update(QUIET)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as importing it would, had PyTorch not come first
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    import ultralytics

    rgb = np.array(Image.open(ultralytics.ASSETS / "zidane.jpg"))
    bgr = np.ascontiguousarray(rgb[..., ::-1])
    args.work.mkdir(parents=True, exist_ok=True)
    if not (checkpoint := args.work.absolute() / "yolo11n.pt").exists():
        shutil.copyfile(args.checkpoint, checkpoint) if args.checkpoint else random_checkpoint(checkpoint, rgb)
    calls: list[Any] = []
    rows, blocks = [], rgb[::2, ::2].repeat(2, 0).repeat(2, 1)
    for size in SIZES:
        other, predictors = len(calls), [theirs(checkpoint, size) for _ in range(2)]
        calls += [functools.partial(one, bgr) for one in predictors]
        for takes, engine in zip(NARROWED, ours(checkpoint, size)):
            boxes = [alike(predictors[0](x[..., ::-1].copy())[0], engine({"image": x[None]})) for x in (blocks, rgb)]
            rows.append(([f"{size[0]} x {size[1]}", takes], other, len(calls), boxes))
            calls.append(functools.partial(engine, {"image": rgb[None]}))
    times = racing.race(calls, args.seconds, rounds=racing.LEAST_ROUNDS if args.seconds else 1)
    print(f"{host.cpu()}, Ultralytics {ultralytics.__version__}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for names, other, own, boxes in rows:
        ratios = *racing.ratio(times, other, own), racing.ratio(times, other, other + 1)[0]
        cells = [f"{np.median(times[:, one]):.1f}" for one in (other, own)] + [f"{ratio:.2f}x" for ratio in ratios]
        print(f"| {' | '.join([*names, *cells, str(len(times)), *boxes])} |", flush=True)


if __name__ == "__main__":
    main()
