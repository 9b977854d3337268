"""Accuracy in BF16, FP8 and INT4, as a deploy reports it. TensorRT-RTX builds each graph, which then runs on the CPU.

python scripts/narrow_accuracy.py IMAGES
"""

from __future__ import annotations

from contenders import Contenders, arguments
from enginesmith.report import rows


def main() -> None:
    parser = arguments(__doc__, ["vit", "distilbert", "resnet50"])
    parser.add_argument("--targets", nargs="+", default=[f"tensorrt-rtx-{name}" for name in ("bf16", "fp8", "int4")])
    args = parser.parse_args()
    for name in args.models:
        for target in Contenders(name, args.images, args.work).ours(*args.targets):
            figures = f"{target.status}, error {target.parity.error:.3f}, {rows.size(target.size_bytes)}"
            print(f"{name}, {target.name}: {figures}", *rows.target_notes(target), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
