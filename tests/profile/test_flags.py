"""Short and dotted flags in profiles."""

import json
import re

import pytest
import wheels
import yaml
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.profile import flags
from dsv4lab.profile.flags import speculation
from dsv4lab.server import canary_fitting, engines, fitting

DRAFTS = profile.shipped("mi300x").engine.flags["speculative-config"]
TEXT = """'{"method": "mtp", "num_speculative_tokens": 1}'"""
COUNT = "engine.flags.speculative-config.num_speculative_tokens"


def write(tmp_path, text, name="mine.yaml"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.parametrize(
    "how",
    [
        ["engine.flags.-cc.pass_config.fuse_allreduce_rms=False"],
        "needle.repeats=1 -cc.pass_config.fuse_allreduce_rms=False",
        {"engine.flags": {"--compilation_config.pass_config.fuse_allreduce_rms": False}},
        "engine:\n  flags:\n    -cc.pass_config.fuse_allreduce_rms: False",
        "engine:\n  flags:\n    -cc.pass_config.fuse_allreduce_rms=False: true",
    ],
)
def test_a_false_dotted_flag_becomes_json(how, tmp_path):
    in_file = isinstance(how, str) and "\n" in how
    path = write(tmp_path, f"model: {{dir: /m}}\n{how if in_file else ''}")
    words = engines.flag_words(profile.load(path, None if in_file else how).engine.flags)
    assert words == ["--compilation-config", '{"pass_config": {"fuse_allreduce_rms": false}}']


def test_short_flags_get_their_long_names(tmp_path):
    text = "model: {dir: /m}\nengine: {flags: {-tp: 2, -O3: true, -ep: true, -ac.Mixed_Case: 80m}}"
    loaded = profile.load(write(tmp_path, text))
    assert loaded.engine.flags == {
        "tensor-parallel-size": 2,
        "optimization-level": 3,
        "enable-expert-parallel": True,
        "attention-config": {"Mixed_Case": 80_000_000},
    }
    assert engines.gpus_wanted(profile.change(loaded, "engine.flags.tp=4").engine) == 4
    with pytest.raises(BadInput, match="two spellings"):
        profile.change(loaded, "engine.flags={tp: 1, tensor_parallel_size: 2}")


@pytest.mark.parametrize("version", ["0.20.1", "0.35.0"])
def test_the_table_has_every_short_flag_of_a_release(version):
    source = (wheels.vllm(version) / "vllm" / "engine" / "arg_utils.py").read_text()
    pairs = re.findall(r'"--([\w-]+)",\s+"(-[a-z]+)"', source)
    assert len(pairs) > 15
    assert [flags.spelt(short) for _, short in pairs] == [long for long, _ in pairs]


@pytest.mark.parametrize("key", ["num_speculative_tokens", "num-speculative-tokens"])
def test_a_dotted_flag_merges_into_an_inherited_mapping(key, tmp_path):
    mine = write(tmp_path, f"extends: mi300x\nengine: {{flags: {{speculative-config.{key}: 5}}}}")
    own = profile.load(mine).engine.flags
    assert own["speculative-config"] == DRAFTS | {"num_speculative_tokens": 5}
    assert not [name for name in own if "." in name]
    swept = profile.change(profile.load(mine), {f"engine.flags.-sc.{key}": 6})
    assert profile.value(swept, f"engine.flags.speculative-config.{key}") == 6
    assert profile.value(swept, COUNT) == 6


@pytest.mark.needs("sweep")
def test_a_dotted_flag_merges_into_json_text_and_a_mapping_replaces_it(tmp_path):
    base = write(tmp_path, f"model: {{dir: /m}}\nengine: {{flags: {{-sc: {TEXT}}}}}", "base.yaml")
    assert profile.load(base).engine.flags == {"speculative-config": TEXT.strip("'")}
    assert profile.value(profile.load(base), COUNT) == 1
    child = "extends: base\nengine: {flags: {-sc.num_speculative_tokens: 2}}"
    both = f"model: {{dir: /m}}\nengine: {{flags: {{sc.num_speculative_tokens: 2, sc: {TEXT}}}}}"
    arm = profile.load(base, {"topk_sweep.arms": {"two": {COUNT: 2}}})
    for loaded in (
        profile.load(write(tmp_path, child)),
        profile.load(write(tmp_path, both)),
        profile.load(base, f"{COUNT}=2"),
        profile.change(arm, arm.topk_sweep.arms["two"]),
    ):
        assert loaded.engine.flags == {
            "speculative-config": {"method": "mtp", "num_speculative_tokens": 2}
        }
    assert profile.load(base, "-sc={a: 1}").engine.flags == {"speculative-config": {"a": 1}}
    with pytest.raises(BadInput, match="does not hold valid JSON"):
        profile.load(base, ["-sc='{broken'", "-sc.a=1"])


def test_null_removes_a_key_and_plus_adds_to_a_list():
    settings = ["-sc.method=null", "-ac.a=null", "-cc.ops=[x]", "-cc.ops+=y,z", "-cc.n='5'"]
    own = profile.load("mi300x", settings).engine.flags
    assert own["speculative-config"].keys() == DRAFTS.keys() - {"method"}
    assert own["compilation-config"] == {"ops": ["x", "y", "z"], "n": 5}
    assert "attention-config" not in own


def test_releases_merge_too_and_what_is_given_wins(tmp_path):
    releases = [
        {"since": "0.21", "flags": {"-sc.a": 1, "-cc": {"b": 1, "c": 1}}},
        {"since": "0.26", "flags": {"-sc.d": 2}},
    ]
    data = {"model": {"dir": "/m"}, "engine": {"flags": {"sc": '{"e": 0}'}}, "releases": releases}
    path = write(tmp_path, yaml.safe_dump(data))

    def fitted(version, *settings):
        return list(fitting.load(path, settings, Version(version)).engine.flags.values())

    assert fitted("0.21") == [{"e": 0, "a": 1}, {"b": 1, "c": 1}]
    assert fitted("0.26", "-sc.a=9", "-cc.c=9") == [{"e": 0, "a": 9, "d": 2}, {"b": 1, "c": 9}]
    assert fitted("0.26", "-sc=null") == [{"b": 1, "c": 1}]


def test_a_stored_run_keeps_its_dotted_flags():
    stored = {"speculative-config.num-speculative-tokens": 3, "compilation-config.x": False}
    data = {"name": "old", "model": {"dir": "/m"}, "engine": {"flags": stored}}
    kept = profile.change(profile.from_json(data, "run"), "needle.repeats=2").engine.flags
    assert kept == stored
    assert engines.flag_words(kept)[2:] == ["--compilation-config.x", "false"]
    old = profile.from_json(data, "run")
    assert not speculation(profile.change(old, canary_fitting.canary_engine(old)).engine.flags)


PATHS = st.lists(st.sampled_from(["a", "B_c", "no-d"]), min_size=1, max_size=3)


@given(st.lists(st.tuples(PATHS, st.integers() | st.booleans()), min_size=1, max_size=6))
def test_dotted_flags_build_the_mapping_that_their_keys_spell(changes):
    expected = {}
    for (*outer, last), value in changes:
        place = expected
        for key in outer:
            place[key] = place[key] if isinstance(place.get(key), dict) else {}
            place = place[key]
        place[last] = value
    settings = [f"-cc.{'.'.join(keys)}={json.dumps(value)}" for keys, value in changes]
    loaded = profile.change(profile.from_json({"name": "a", "model": {"dir": "/m"}}, ""), settings)
    assert loaded.engine.flags == {"compilation-config": expected}
