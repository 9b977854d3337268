"""The proof itself: faults planted in real engines are caught, and the sound engines pass."""

import dataclasses

import planted_faults
import pytest

FEW_SIZES = {
    "classifier": {"batch": {"min": 8, "opt": 8, "max": 8}, "size": {"min": 8, "opt": 11, "max": 11}},
    "detector": {"batch": {"min": 4, "opt": 5, "max": 9}},
    "tagger": {"batch": {"min": 16, "opt": 16, "max": 16}, "length": {"min": 9, "opt": 12, "max": 12}},
}


@pytest.mark.parametrize("name", FEW_SIZES)
def test_planted_faults_are_caught(name, tmp_path):
    model = dataclasses.replace(getattr(planted_faults, name)(), dims=FEW_SIZES[name])
    engines = planted_faults.deployed(model, tmp_path)
    assert [engine.precision for engine in engines] == ["fp32", "fp16", "int8"]
    for engine in engines:
        assert engine.verdict(engine.run).failure is None and engine.excess(engine.run) < 1
        assert all({at[dim] for at in engine.listed} == {at[dim] for at in model.points()} for dim in model.dims)
        assert not list(planted_faults.unnoticed(engine)), engine.precision
        over = [one for one in planted_faults.planted(engine, aims=(2,)) if one.excess > 1]
        assert len(over) >= 5 and not [(one.fault.kind, engine.precision) for one in over if one.missed]
