"""Models that nobody chose give no wrong engine, and the comparison that says so can fail."""

import subprocess
import sys

import fuzz
import numpy as np
from fuzz_models import Draft


def test_generated_models_give_no_wrong_engine(tmp_path):
    done = subprocess.run([sys.executable, fuzz.__file__, tmp_path, "--seeds", "5-11"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = fuzz.read(tmp_path).values()
    assert [(result.verdict, result.engines) for result in results] == [("fine", 3)] * 7, done.stdout
    assert {"pass", "rewrite"} <= {name.split()[0] for result in results for name in result.acted}


def test_a_seed_always_gives_the_same_model():
    assert Draft(5).source() == Draft(5).source() != Draft(6).source()


def test_the_comparison_notices_one_wrong_element_at_one_size(tmp_path):
    (file := tmp_path / "net.py").write_text((draft := Draft(5)).source())
    judge = fuzz.Judge(draft, file)

    def faulty(inputs):
        outputs = judge.eager(inputs)
        if inputs is judge.samples[-1][1]:
            outputs["output_0"].flat[0] += 0.01 * np.abs(outputs["output_0"]).max()
        return outputs

    assert judge.miss(lambda: judge.eager) is None
    assert "output_0 differs" in judge.miss(lambda: faulty)
