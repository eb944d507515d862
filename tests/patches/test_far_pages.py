"""The indexer beyond 2 GiB: stock, with AITER's kernel edited, and with ours in its place.

AITER is the rehearsal's stand-in, whose loads stop at 2 GiB as the real ones do.
"""

import functools
import json
from dataclasses import replace

import harness
import pytest
import wheels
from helpers import ROOT

from dsv4lab import patches, profile
from dsv4lab.base import files
from dsv4lab.patches import (
    PATCHED,
    Context,
    assessment,
    building,
    fast,
    sources,
    tryouts,
)
from dsv4lab.patches.catalogue import SPARSE_OPS
from dsv4lab.patches.catalogue import aiter_64bit_offsets as offsets
from dsv4lab.server import patching

ID = "aiter_64bit_offsets"
STAND_IN = ROOT / "scripts" / "rehearsal" / "site" / "aiter"
NARROW = "amd.buffer_load(ptr=scale_buffer, offsets=entry + page * stride_scale_seq)"
WIDE = "gl.load(scale_buffer + entry + page.to(gl.int64) * stride_scale_seq)"
KERNEL = f"""
from somewhere import language as gl

def {offsets.KERNEL}(KV_buffer, scale_buffer, weights):
    half = ChunkK // 2
    fits = ChunkKPerStage % KVBlockSize == 0
    if IS_GFX1250:
        return describe(base=KV_buffer)
    gates = amd.buffer_load(ptr=weights, offsets=0)
    if LoadBlockIndiceForEachStage:
        keys = gl.load(KV_buffer + page[None, :].to(tl.int64) * stride_k_seq)
        scales = SMALL_PAGES
    else:
        scales = LARGE_PAGES
"""


def install(aiter=STAND_IN):
    found = patches.install_at(wheels.vllm("0.28.0"))
    return replace(found, roots=found.roots | {"aiter": aiter})


@functools.cache
def outcomes():
    prebuilt = {offsets.PREBUILT: "1"}
    trees = {"stock": str(wheels.vllm("0.28.0"))}
    for name, options in {
        "edited": {},
        "ours": {"variables": prebuilt, "skip": ["draft_lengths"]},
    }.items():
        survey = sources.survey(install(), "gfx942", **options)
        trees[name] = str(building.build(survey, harness.scratch() / f"far-{name}").path)
    variables = {"TREES": json.dumps(trees), "AITER": str(STAND_IN), "REHEARSAL_DEVICE": "cpu"}
    triton = wheels.unpacked("triton==3.6.0")
    return harness.outcomes("far_pages", triton, TRITON_INTERPRET="1", **variables)


@pytest.mark.parametrize(
    ("case", "stock_error"),
    [
        ("near", None),
        ("beyond_2_gib", "row 0 is wrong, with 64 zeros"),
        ("beyond_4_gib", "row 0 is wrong"),
        ("a_length_a_request", None),
        ("a_length_a_query", "row 0 is wrong"),
        ("four_heads", None),
    ],
)
@pytest.mark.slow
def test_the_edit_and_our_kernel_are_right_where_stock_is_not(case, stock_error):
    stock = outcomes()[f"stock_{case}"]
    assert stock_error in (stock or "passed").splitlines()[-1] if stock_error else stock is None
    assert outcomes()[f"edited_{case}"] is None
    assert outcomes()[f"ours_{case}"] is None


@pytest.mark.slow
def test_a_shape_that_a_kernel_cannot_serve_is_refused_and_not_handed_on():
    assert "does not compile for 16 heads" in outcomes()["stock_sixteen_heads"]
    assert outcomes()["ours_sixteen_heads"] is None
    assert "NotImplementedError: The 64-bit indexer kernel" in outcomes()["ours_many_heads"]


def judged(tmp_path, small, large=NARROW, old="", new=""):
    text = KERNEL.replace("SMALL_PAGES", small).replace("LARGE_PAGES", large).replace(old, new)
    files.write(tmp_path / offsets.FILE, text)
    return sources.survey(install(tmp_path / "aiter"), "gfx942")


def changed(survey):
    return {path for path in (offsets.FILE, SPARSE_OPS) if ID in survey.changed_by.get(path, ())}


def test_narrow_loads_in_the_branch_for_other_pages_do_not_count(tmp_path):
    assert judged(tmp_path, WIDE).findings[ID].status == "fixed_upstream"
    other_rule = judged(tmp_path, WIDE, old="ChunkK // 2", new="ChunkK // 8")
    assert changed(other_rule) == {offsets.FILE}


def test_one_narrow_load_is_enough_and_only_that_one_is_edited(tmp_path):
    survey = judged(tmp_path, NARROW)
    before, after = (tmp_path / offsets.FILE).read_text(), survey.files[offsets.FILE].decode()
    widened = "gl.load(scale_buffer + (entry + page.to(gl.int64) * stride_scale_seq))"
    assert after == before.replace(NARROW, widened, 1) and changed(survey) == {offsets.FILE}


@pytest.mark.parametrize(
    "load",
    [
        NARROW.replace(")", ", mask=used)"),
        NARROW.replace("page * stride_scale_seq", "start"),
        WIDE.replace(".to(gl.int64)", ""),
        "gl.load(scale_buffer + (page * stride_scale_seq).to(gl.int64))",
        "read(scale_buffer, page)",
        "1 +",
    ],
)
def test_our_kernel_takes_over_from_one_that_is_not_recognised(load, tmp_path):
    survey = judged(tmp_path, load)
    assert changed(survey) == {SPARSE_OPS} and assessment.alarms(survey) == []
    again = survey.patched_source()
    assert offsets.check(again, Context(survey.install.version, "gfx942")) == PATCHED


def test_our_kernel_takes_over_where_aiter_has_no_source(tmp_path):
    assert changed(sources.survey(install(tmp_path), "gfx942")) == {SPARSE_OPS}


def test_our_kernel_takes_over_from_a_prebuilt_one_wherever_that_is_asked_for(monkeypatch):
    def planned(*settings):
        loaded = profile.load("dsw", ["patches.gpu=gfx942", *settings])
        return changed(patching.survey_of(install(), loaded.patches, None, loaded.engine))

    assert planned() == {offsets.FILE}
    assert planned(f"engine.env.{offsets.PREBUILT}=1") == {SPARSE_OPS}
    monkeypatch.setenv(offsets.PREBUILT, "1")
    assert planned() == {SPARSE_OPS}


def test_a_trial_that_finds_our_kernel_slower_leaves_it_in_place(tmp_path):
    survey = sources.survey(install(tmp_path), "gfx942")
    rows = [
        tryouts.Row(kernel="indexer_decode", tokens=8, status="slower"),
        tryouts.Row(kernel="indexer_decode", tokens=64, status="on", tile={"KEYS": 128}),
    ]
    tiles = tryouts.Tryout(stack={}, created="", rows=rows).tiles()
    switched = fast.Site(survey.patched_source()).switched_on(tiles)
    assert switched[SPARSE_OPS].startswith(survey.files[SPARSE_OPS].rstrip())
    assert b"return wide_indexer.scores(" in switched[SPARSE_OPS]
