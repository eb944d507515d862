"""A tuning of a profile that has the fast kernels."""

import pytest

from dsv4lab import profile
from dsv4lab.experiments import tuning
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import fitting

gpu = pytest.importorskip("fake_gpu").gpu  # it goes with the tests of the fast kernels


@pytest.mark.slow
@pytest.mark.needs("fast_kernels")
def test_points_that_lose_the_fast_kernels_are_labelled_and_get_a_control(gpu):
    from dsv4lab.experiments import fast_kernels

    tryout = fast_kernels.choose(fitting.load(gpu))
    keys = {"tuning.keys": {"engine.env.VLLM_ROCM_USE_AITER": ["1"]}}
    loaded = profile.change(fitting.load(gpu), keys | {"patches.kernels": tryout.name})
    points = tuning.plan(Lab(Run.create(loaded), loaded, "tuning"))
    labels = [(*point.settings.values(), point.columns["fast_kernels"]) for point in points]
    assert labels == [(None, "on"), (None, "off"), ("1", "off")]
