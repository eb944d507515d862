"""The Triton kernels: their results, their builds for AMD, and their places in real releases."""

import copy
import functools
import json

import harness
import pytest
import wheels
from helpers import ROOT

from dsv4lab.patches import (
    RUNTIME,
    building,
    fast,
    tryouts,
)

EMULATION = ROOT / "scripts" / "rehearsal" / "site"
ONLY_IN_0_20 = {"mhc_head", "norms", "topk", "output_projection", "compressor_gemm"}
ABSENT = {"0.20.1": set(), "0.26.0": ONLY_IN_0_20, "0.35.0": ONLY_IN_0_20 | {"indexer_decode"}}
OF_THE_TRIAL = [
    "rows_longer_than_a_tile",
    "one_rank_of_several",
    "a_layer_with_a_window_alone",
    "an_index_beyond_the_cache_is_passed_over",
    "a_cached_nan_counts_as_zero",
    "the_rough_case_is_rough",
    "the_earliest_of_equal_scores_is_taken",
    "a_token_of_nan_is_routed_to_distinct_experts",
    "fp8_is_exact_for_every_bfloat16",
    "only_a_right_and_faster_kernel_is_on",
    "a_call_goes_by_the_nearest_size",
]


def outcomes(module, *paths, **variables):
    triton = wheels.unpacked("triton==3.6.0")
    return harness.outcomes(module, *paths, triton, PATCHES=str(RUNTIME.parent), **variables)


def site(version):
    survey = harness.surveyed(version)
    return fast.Site(survey.patched_source())


@functools.cache
def switched_on(version):
    """The overlay with every needed patch and every kernel."""
    survey = copy.deepcopy(harness.surveyed(version))
    rows = [
        tryouts.Row(kernel=name, tokens=8, status="on", tile=kernel["tiles"][0])
        for name, kernel in fast.KERNELS.items()
    ]
    added = site(version).switched_on(tryouts.Tryout(stack={}, created="", rows=rows).tiles())
    survey.files |= added
    survey.changed_by |= {path: [fast.ID] for path in added}
    return building.build(survey, harness.scratch() / f"{version}-kernels").path


@pytest.mark.parametrize("scenario", [*fast.KERNELS, *OF_THE_TRIAL])
@pytest.mark.slow
def test_in_the_interpreter(scenario):
    assert outcomes("kernel_results", EMULATION, TRITON_INTERPRET="1")[scenario] is None


@pytest.mark.parametrize("kernel", fast.KERNELS)
@pytest.mark.parametrize("gpu", ["gfx942", "gfx950"])
@pytest.mark.slow
def test_every_tile_compiles_within_the_shared_memory(gpu, kernel):
    assert outcomes("kernel_builds", GPU=gpu)[kernel] is None


@pytest.mark.parametrize("version", ABSENT)
def test_the_kernels_that_have_a_place_in_each_release(version):
    assert fast.KERNELS.keys() - site(version).hooks().keys() == ABSENT[version]


def test_a_function_with_a_parameter_that_is_not_known_is_left_alone():
    found = site("0.26.0")
    for name, old in (
        ("sparse_prefill", "def rocm_sparse_attn_prefill("),
        ("insert", "_quant_insert("),
    ):
        path = found.hooks()[name].path
        found.source.write(path, found.source.text(path).replace(old, f"{old}layout, "))
        assert name not in found.hooks() and "sparse_decode" in found.hooks()


@pytest.mark.parametrize("version", ["0.20.1", "0.26.0"])
@pytest.mark.slow
def test_vllm_runs_each_kernel_in_its_place_and_agrees_with_the_reference(version):
    emulated = {"DSV4LAB_EMULATED": "gfx942", "REHEARSAL_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
    hooks = site(version).hooks()
    found = outcomes(
        *("kernel_places", switched_on(version), EMULATION, wheels.unpacked("gguf==0.17.1")),
        **emulated,
        VLLM_ROCM_USE_AITER="1",
        TORCHDYNAMO_DISABLE="1",
        HOOKS=json.dumps(hooks),
    )
    assert found == dict.fromkeys(hooks)
