"""Our INT8 engines beside the stock recipes: accuracy, speed over FP32, and the time that each took to make.

python scripts/int8_accuracy.py IMAGES

Every file is run here again on the evaluation set. TensorRT's graphs run on the CPU, and have no speed.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Contenders, arguments
from enginesmith import backends
from enginesmith.compiler.graphs import files
from enginesmith.compiler.precision import simulation
from enginesmith.measure import racing

COLUMNS = ("model", "engine", "top-1", "agrees", "error", "INT8 share", "over FP32", "seconds")


def opened(backend: str, path: Path) -> Any:
    setup = backends.named(backend).setup()
    return backends.driver(setup).open_artifact(path, setup)


def scores(one: Contenders, run: Any) -> list[str]:
    samples = [(next(iter(run(s.inputs).values())) if run else None, s) for s in one.bundle.data("evaluation")]
    want = np.concatenate([next(iter(sample.outputs.values())) for _, sample in samples])
    got = np.concatenate([logits for logits, _ in samples]) if run else want
    labels = [label for _, sample in samples if sample.labels is not None for label in sample.labels]
    top_1 = f"{100 * np.mean(got.argmax(1) == labels):.1f}" if labels else ""
    agreement, error = np.mean(got.argmax(1) == want.argmax(1)), np.linalg.norm(got - want) / np.linalg.norm(want)
    return [top_1, f"{100 * agreement:.1f}", f"{error:.3f}"] if run else [top_1, "", ""]


def speed(one: Contenders, run: Any, plain: Any) -> str:
    times = racing.race([functools.partial(engine, one.example(1)) for engine in (plain, run)], 3)
    return f"{racing.ratio(times, 0, 1)[0]:.1f}x"


def main() -> None:
    args = arguments(__doc__, ["resnet50", "mobilenetv3", "vit", "distilbert"]).parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in args.models:
        one = Contenders(name, args.images, args.work)

        def row(*cells: str, name: str = name) -> None:
            print(f"| {' | '.join([name, *cells, *[''] * len(COLUMNS)][: len(COLUMNS)])} |", flush=True)

        row("PyTorch", *scores(one, None))
        names = ["openvino-int8", "tensorrt-rtx-int8", *(["onnxruntime-int8"] if name == "distilbert" else [])]
        for target in one.ours(*names):
            if target.status == "verified":
                run = opened(target.backend, one.out / str(target.artifact))
                gain = speed(
                    one,
                    run,
                    opened(
                        target.backend,
                        one.out / str(target.graph if target.backend == "openvino" else "bundle/model.onnx"),
                    ),
                )
            else:
                run, gain = simulation.open_model(files.load(one.out / str(target.graph))), ""
            assert target.reduction is not None
            figures = [f"{target.reduction.int8_share:.0%}", gain, f"{target.reduction.seconds:.0f}"]
            row(f"ours, {target.name}: {target.reduction.recipe}", *scores(one, run), *figures)
        run = opened("openvino", path := one.stock_nncf("onnx"))
        gain = speed(one, run, opened("openvino", one.stock_openvino("onnx")))
        row("stock NNCF", *scores(one, run), "", gain, f"{one.seconds(path):.0f}")
        run = opened("openvino", path := one.stock_qdq())
        row("stock symmetric Q/DQ", *scores(one, run), "", "", f"{one.seconds(path):.0f}")


if __name__ == "__main__":
    main()
