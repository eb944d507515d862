"""What the real machines bring: other releases, a network volume, and GPUs that are not ours."""

from types import SimpleNamespace

import psutil
import pytest
import wheels
from helpers import cli, sets, v4_config
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.profile.schema import Engine
from dsv4lab.server import engines, fitting, patching, preflight
from dsv4lab.server.machine import gpus, host
from dsv4lab.server.machine.gpus import Gpu
from dsv4lab.tools import kv_plan

VISIBLE = [f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA")]


@pytest.mark.parametrize("version", ["0.20.1", "0.26.0", "0.28.0"])
def test_dsw_needs_no_flag_by_hand_and_the_studys_kv_cache(version):
    found = {"patches.vllm_dir": wheels.vllm(version), "engine.python": "none"}
    loaded = fitting.load("dsw", found | {"patches.gpu": "gfx942"})
    assert not {"moe_backend", "bad_argument"} & {
        problem.kind for problem in preflight.check(loaded) if problem.level == "error"
    }
    survey = patching.plan(loaded)
    assert [id for id, finding in survey.findings.items() if finding.status == "use_flag"] == []
    assert ("indexer_fnuz_writer" in survey.built) == (version != "0.20.1")

    def needed_gib(settings):
        flags = profile.change(loaded, settings).engine.flags
        return kv_plan.make(v4_config(), Version(version), flags).to_json()["needed_gib"]

    assert needed_gib({}) == pytest.approx(6.7, abs=0.1)
    assert needed_gib({"engine.flags.max-num-batched-tokens": 32768}) == 13.17


@pytest.mark.needs("negative")
def test_dsws_negative_case_asks_for_that_token_budget():
    loaded = profile.load("dsw")
    case = profile.change(loaded, loaded.negative_cases["batched_tokens_32k"].set)
    assert profile.differences(loaded, case)["engine.flags.max-num-batched-tokens"][1] == 32768


def test_a_flag_of_ones_own_wins_over_an_inherited_releases(tmp_path):
    def flags(name, settings=None, version="0.28.0+rocm723"):
        found = fitting.load(name, settings, Version(version)).engine.flags
        return found["moe-backend"], found["max-num-batched-tokens"]

    assert flags("dsw", version="0.20.1") == ("triton", 16384)
    assert flags("dsw", version="0.21.0rc1") == ("triton_unfused", 16384)
    assert flags("dsw") == ("triton_unfused", 8192)
    assert flags("dsw", version="0.32.0") == ("triton_unfused", 8192)
    assert flags("dsw", version="0.33.0") == ("aiter_triton_mxfp4_bf16", 8192)
    assert flags("dsw", "engine.flags.max_num_batched_tokens=16K") == ("triton_unfused", 16384)
    (tmp_path / "mine.yaml").write_text("extends: dsw\nengine: {flags: {moe-backend: aiter}}")
    assert flags(tmp_path / "mine.yaml") == ("aiter", 8192)
    for releases in ("[{since: new}]", "[{since: 0.3, flags: {port: 1}}]", "[7]"):
        with pytest.raises(BadInput, match="releases"):
            profile.load("dsw", [f"releases={releases}", "engine.flags.seed=1"])


@pytest.mark.parametrize(
    ("kind", "free", "warned"), [("nfs4", 1e12, True), ("fuse", 1e15, True), ("ext4", 1e12, False)]
)
def test_weights_on_a_network_volume_are_warned_of(tmp_path, monkeypatch, kind, free, warned):
    mounts = [
        SimpleNamespace(mountpoint=p, fstype=k) for p, k in (("/", "xfs"), (str(tmp_path), kind))
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(host, "free_bytes", lambda path: free)
    problems = preflight.check(profile.load("dsw", {"model.dir": tmp_path / "model"}))
    assert any("quota" in problem.message for problem in problems) == warned
    assert host.network_volume(tmp_path, 10**8) is None


@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(1, 4))
def test_hips_list_counts_within_rocrs(outer, inner, wanted):
    env = {name: ",".join(map(str, order)) for name, order in zip(VISIBLE, (outer, inner))}  # noqa: B905
    engine = Engine(env=env, flags={"tensor-parallel-size": wanted})
    found = engines.its_gpus(engine, [Gpu(str(index)) for index in range(4)])
    assert [int(card.name) for card in found] == [outer[index] for index in inner[:wanted]]


@pytest.mark.parametrize(("listed", "used"), [("0", [1]), ("1", [9]), ("", [1]), ("GPU-1f", [])])
def test_a_load_test_records_the_servers_own_card(lab_for, monkeypatch, listed, used):
    cards = [Gpu(total_bytes=10, used_bytes=1), Gpu(total_bytes=10, used_bytes=9)]
    monkeypatch.setattr(engines, "gpus", lambda python: cards)
    monkeypatch.setattr(gpus, "in_use", lambda: cards)
    for name in VISIBLE:
        monkeypatch.setenv(name, listed if name.startswith("HIP") else "")
    assert lab_for().backend.gpu_memory() == [(each, 10) for each in used]


def test_a_stack_gets_the_flags_of_its_images_release(toy, tmp_path):
    image = f"stack.image=vllm/vllm-openai-rocm:v0.28.0@sha256:{'a' * 64}"
    where = ("--out", tmp_path / "deploy", "--domain", "llm.example.org", "--allow", "10.0.0.0/8")
    done = cli("stack", "dsw", "--force", *where, *sets(image, f"model.dir={tmp_path / 'weights'}"))
    assert done.returncode == 0, done.stderr
    assert "triton_unfused" in (tmp_path / "deploy" / "compose.yaml").read_text()


def test_a_lab_at_another_image_has_a_server_of_that_image(lab_for):
    image = f"vllm/vllm-openai-rocm@sha256:{'0' * 64}"
    assert lab_for().at({"stack.image": image}).backend.profile.stack.image == image
