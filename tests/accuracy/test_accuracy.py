"""The model keeps the error that every estimate states, on the kernels that were set aside."""

import json
from statistics import fmean

import pytest

from kernelsteps.bench.estimating import USUAL_ERROR
from kernelsteps.runtime import simulator
from tests.accuracy.launches import LAUNCHES, held_out
from tests.accuracy.scores import FILES, Scores, pairs


@pytest.mark.thorough
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_kernels_that_were_set_aside(file):
    if (
        json.loads(file.read_bytes())["machine"]["software"]["NVRTC"]
        != simulator.compiler().version
    ):
        pytest.skip("the times are of another compiler's code")
    aside = [trial for trial in LAUNCHES if held_out(trial.kernel)]
    scores = Scores(list(pairs(file, aside)))
    assert len(scores.pairs) >= 0.75 * len(aside), "too many kernels have changed: time them again"
    assert scores.median_error <= USUAL_ERROR
    assert fmean(scores.near) >= 0.9
    assert fmean(scores.ordered) >= 0.95
