"""The data stage: preprocess each set once, and save it with the reference's answers."""

from __future__ import annotations

from pathlib import Path

from enginesmith.config.schema import Config
from enginesmith.core.records import Exported, Prepared
from enginesmith.core.samples import SampleSet
from enginesmith.frontend.data import resizing
from enginesmith.frontend.data.writer import Writer
from enginesmith.frontend.export.references import points_to_save
from enginesmith.jobs import workers
from enginesmith.measure import parts


def prepare(config: Config, exported: Exported, folder: Path) -> Prepared:
    workers.progress("loading the model")
    writer = Writer(config, exported, folder)
    result, calibration, evaluation = writer.result, config.data.calibration, config.data.evaluation
    if calibration and not calibration.absent:
        writer.split(calibration)
    elif any(target.precision == "int8" for target in config.targets):
        writer.synthesise()
        lack = (
            f"{calibration.paths[calibration.absent[0]]} does not exist"
            if calibration
            else "there is no data.calibration"
        )
        result.warnings.append(f"{lack}, so INT8 is calibrated on random numbers")
    if evaluation and evaluation.absent:
        result.warnings.append(
            f"{evaluation.paths[evaluation.absent[0]]} does not exist, so no task accuracy is measured"
        )
    elif evaluation:
        writer.evaluate(evaluation)
        if shared := len(writer.digests["evaluation"] & (writer.digests["calibration"] | writer.digests["held_out"])):
            result.warnings.append(f"{shared} evaluation samples are also in the calibration set, which flatters INT8")
    if any(target.precision == "int8" for target in config.targets):
        resizing.write(
            writer.subject.run, exported.signature, points_to_save(exported.signature, config), folder, folder
        )
    result.parts = dict(exported.parts)
    for sample in SampleSet(folder / "held_out") or SampleSet(folder / "evaluation"):
        for name, found in result.parts.items():
            result.parts[name] = [parts.widened(part, sample.outputs[name]) for part in found]
    for spec in exported.signature.inputs:
        low, high = writer.extents.get(spec.name, (0, 0))
        if spec.range and spec.name in writer.extents and (low < spec.range[0] - 1e-3 or high > spec.range[1] + 1e-3):
            result.warnings.append(
                f"samples of '{spec.name}' run from {low:.4g} to {high:.4g}, "
                f"outside its range {list(spec.range)}; check "
                "the preprocessing, or widen `range`"
            )
    return result
