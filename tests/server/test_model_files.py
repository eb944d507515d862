"""Verifying weights, and building the runtime tree."""

import json
from pathlib import Path

import pytest
from helpers import cli, cli_json, snapshot, write_model
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab.errors import BadInput, Failed
from dsv4lab.lab import Lab
from dsv4lab.profile.schema import Model
from dsv4lab.server import weights
from dsv4lab.server.failures import ServerFailed
from dsv4lab.server.weights import made, shards

FIRST = "model-00001-of-00002.safetensors"
SECOND = "model-00002-of-00002.safetensors"


@pytest.fixture
def saved(tmp_path):
    return write_model(tmp_path / "weights", index_topk=512)


@given(st.integers(0, 150))
def test_a_shard_cut_anywhere_is_named(tmp_path, size):
    shard = write_model(tmp_path / "m") / FIRST
    shard.write_bytes(shard.read_bytes()[:size])
    assert [problem.file for problem in shards.verify(shard.parent)] == [FIRST]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: path.write_bytes(path.read_bytes() + b"x"), "too long"),
        (lambda path: path.write_bytes(path.with_name(SECOND).read_bytes()), "lacks 2 tensors"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "dangling link"),
    ],
)
def test_verify_names_the_file_and_its_fault(saved, damage, message):
    damage(saved / FIRST)
    status, answer = cli_json("verify", saved)
    assert (status, answer["ok"], len(answer["problems"])) == (1, False, 1)
    assert answer["problems"][0]["file"] == FIRST
    assert message in answer["problems"][0]["message"]


def test_verify_tells_whole_from_no_folder(saved):
    assert cli_json("verify", saved) == (0, {"ok": True, "verdict": "passed", "problems": []})
    assert cli("verify", saved / "nowhere").returncode == 2


@pytest.mark.parametrize("where", ["run", "weights", "weights/inside", "alias"])
def test_the_tree_never_writes_into_the_weights(saved, tmp_path, where):
    (tmp_path / "alias").symlink_to(saved)
    before = snapshot(saved)
    built = weights.build_tree(
        Model(dir=saved, run_dir=tmp_path / where, overrides={"index_topk": 64})
    )
    assert snapshot(saved) == before
    assert json.loads((built.path / "config.json").read_text())["index_topk"] == 64
    assert (built.path / FIRST).readlink() == saved / FIRST


def test_rebuilding_repairs_links_and_changes_nothing_else(saved, tmp_path):
    model = Model(dir=saved, run_dir=tmp_path / "run", overrides={"index_topk": 64})
    path = weights.build_tree(model).path
    assert weights.build_tree(model).changed == []
    for name, target in ((FIRST, tmp_path / "gone"), ("config.json", saved / "config.json")):
        (path / name).unlink()
        (path / name).symlink_to(target)
    assert weights.build_tree(model).changed == ["config.json", FIRST]
    assert shards.verify(path) == []
    assert json.loads((saved / "config.json").read_text())["index_topk"] == 512


def test_a_tree_is_refused_over_other_weights_or_for_a_key_that_does_nothing(saved, tmp_path):
    other = write_model(tmp_path / "other")
    with pytest.raises(BadInput, match="weights of its own"):
        weights.build_tree(Model(dir=saved, run_dir=other))
    with pytest.raises(BadInput, match="has no indexer"):
        weights.build_tree(Model(dir=other, overrides={"index_topk": 64}))
    with pytest.raises(BadInput, match="Did you mean 'index_topk'"):
        weights.build_tree(Model(dir=saved, overrides={"index_top_k": 64}))
    with pytest.raises(Failed, match="02_download"):
        weights.build_tree(Model(source="modelscope", id="a/b", dir=tmp_path / "empty"))


def test_the_miniature_is_one_backbone_with_two_indexers_under_12_mb():
    sound, weak = (
        weights.require(Model(source="miniature", id=f"mini-{n}")) for n in ("sound", "weak")
    )
    differing = {
        name.name for name, data in snapshot(sound).items() if data != (weak / name).read_bytes()
    }
    assert "indexer.safetensors" in differing and "backbone.safetensors" not in differing
    assert sum(map(len, snapshot(made.MINIATURE).values())) < 12_000_000


def test_weights_that_are_mended_after_a_refused_launch_leave_a_run_that_resumes(lab_for):
    lab = lab_for()
    shard = Path(lab.profile.model.dir, FIRST)
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-10])
    with pytest.raises(ServerFailed, match="cut short"):
        lab.ask("Hello")
    shard.write_bytes(whole)
    answered = lab.ask("Hello")
    assert Lab(lab.run, lab.profile, lab.stage).ask("Hello")["id"] == answered["id"]
