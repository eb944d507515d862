"""Statuses and overlays, on the real wheels."""

import hashlib
import os
import shutil
import subprocess
import sys

import catalogue_page
import pytest
import wheels
from harness import patched, surveyed
from helpers import ROOT, cli, cli_json, sets

from dsv4lab import patches, profile
from dsv4lab.errors import Failed
from dsv4lab.patches import building, catalogue, fast, sources, status
from dsv4lab.server import patching
from dsv4lab.server.failures import ServerFailed

VERSIONS = ("0.20.1", "0.26.0", "0.35.0")
N, F, NA = "needed", "fixed_upstream", "not_applicable"
STATUSES = {
    "mhc_fallback": (N, F, F),
    "mxfp4_unfused": (N, "use_flag", "use_flag"),
    "e8m0_scales": (N, F, F),
    "topk_fallback": (N, F, F),
    "indexer_cache_assert": (N, F, F),
    "fp8_einsum_fallback": (N, F, F),
    "qnorm_rope_insert_fallback": (N, F, F),
    "sparse_prefill_fallback": (N, F, F),
    "sparse_decode_fallback": (N, F, F),
    "mqa_tile_size": ("review", F, F),
    "bitmatrix_mask": (N, N, N),
    "indexer_fnuz_writer": (NA, N, N),
    "mla_cache_format": (NA, F, F),
    "aiter_64bit_offsets": (NA, N, NA),
    "draft_lengths": (NA, N, NA),
    "deterministic_topk": (N, N, N),
    "causal_verify": (NA, NA, F),
    "draft_noise": (NA, N, F),
    "kv_load_fence": (N, N, F),
    "window_rope": (N, N, F),
    "ogs_tile_geometry": ("optional",) * 3,
}


@pytest.mark.parametrize("id", STATUSES)
def test_status_on_each_release(id):
    assert tuple(surveyed(version).findings[id].status for version in VERSIONS) == STATUSES[id]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_build_is_complete_repeatable_and_leaves_the_wheel_alone(version, tmp_path):
    stock, out = wheels.vllm(version), tmp_path / "overlay"

    def state():
        return {p: (p.stat().st_size, p.stat().st_mtime_ns) for p in stock.rglob("*.py")}

    before = state()
    code, built = cli_json("patch", "build", "--vllm", stock, "--gpu", "gfx942", "--out", out)
    assert code == 0
    assert all(row["built"] for row in built["patches"] if row["status"] == "needed")
    for row in built["files"]:
        assert hashlib.sha256((out / row["path"]).read_bytes()).hexdigest() == row["sha256"]
        assert f"+++ b/{row['path']}" in (out / "diffs" / f"{row['path']}.diff").read_text()
    assert building.build(surveyed(version), out).changed == []
    again = sources.survey(patches.install_at(out), "gfx942")
    assert [id for id, finding in again.findings.items() if finding.status == "needed"] == []
    assert state() == before


def test_status_imports_nothing_from_vllm_and_says_what_is_untried():
    script = (
        "import sys; from dsv4lab import cli; cli.whole_app()(sys.argv[1:], standalone_mode=False);"
        "assert not {'vllm', 'torch'} & set(sys.modules)"
    )
    argv = [sys.executable, "-c", script, "patch", "status", "--vllm", wheels.vllm("0.20.1")]
    env = os.environ | {"PYTHONPATH": str(wheels.vllm("0.20.1"))}
    said = subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stdout
    assert status.NOT_RUN_ON_AMD in said and catalogue.patches()["e8m0_scales"].upgrade in said


def test_source_that_is_not_recognised_is_never_patched(tmp_path):
    shutil.copytree(patched("0.20.1"), tmp_path / "site", symlinks=True)
    for path in surveyed("0.20.1").files:
        (tmp_path / "site" / path).write_text("rewritten = True\n")
    result = sources.survey(patches.install_at(tmp_path / "site"), "gfx942")
    assert result.files == {}
    assert {result.findings[id].status for id in surveyed("0.20.1").built} == {"review"}


def test_the_gpu_and_the_flags_decide_what_applies():
    found = patches.install_at(wheels.vllm("0.26.0"))
    assert sources.survey(found, None).files == {}
    plain = sources.survey(found, "gfx950", {})
    assert not {"indexer_fnuz_writer", "draft_noise", "kv_load_fence"} & plain.built.keys()
    assert "bitmatrix_mask" not in sources.survey(found, "gfx942", skip=["bitmatrix_mask"]).built


def test_an_overlay_is_never_written_over_anything_else(tmp_path):
    (tmp_path / "mine.txt").touch()
    for out, message in ((tmp_path, "something other"), (wheels.vllm("0.26.0"), "overlaps")):
        done = cli("patch", "build", "--vllm", wheels.vllm("0.26.0"), "--out", out)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.launcher=compose", f"stack.image=a@sha256:{'0' * 64}"], "--pack-version"),
        (["engine.python=/no/such/python"], "--vllm"),
    ],
)
def test_with_no_vllm_to_read_the_command_says_how_to_name_one(settings, message):
    done = cli("patch", "status", "dsw", *sets(*settings))
    assert done.returncode == 2 and message in done.stderr


def test_an_overlay_that_does_not_import_is_not_launched(lab_for, tmp_path):
    broken = tmp_path / "site"
    shutil.copytree(ROOT / "tests" / "fakes", broken)
    (broken / "vllm" / "__init__.py").write_text("raise ImportError('no such kernel')\n")
    python = tmp_path / "engine" / "python"
    python.write_text(python.read_text().replace(str(ROOT / "tests" / "fakes"), str(broken)))
    lab = lab_for("patches.enable=load_marker")
    with pytest.raises(Failed, match=r"does not import.*no such kernel"):
        patching.build(lab.profile)
    with pytest.raises(ServerFailed, match="does not import"):
        lab.server()
    assert lab.run.records.of("launch") == []


def test_the_docs_table_is_generated_from_the_catalogue():
    cure = "Run: python tests/patches/catalogue_page.py"
    assert catalogue_page.PAGE.read_text() == catalogue_page.up_to_date(), cure


def test_the_cpu_profile_exercises_an_overlay():
    assert profile.load("cpu").patches.enable == ["load_marker"]


def test_the_kernels_are_listed_and_skipped_like_a_patch_but_are_no_module():
    survey = surveyed("0.26.0")
    assert fast.ID == patching.FAST_KERNELS and fast.ID not in catalogue.modules()
    assert fast.ID in catalogue.skipped(["all"])
    optional = [row["id"] for row in status.rows(survey) if row["status"] == "optional"]
    assert fast.ID in optional and optional == sorted(optional)
