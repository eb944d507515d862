"""The commands `bisect` and `try-fix`, on the fake engine."""

import json
import os
import secrets
import shutil
import sys

import pytest
import yaml
from fake_model import FakeModel
from helpers import FAKES, cli, cli_json, lab_on, sets, spawned, write_model

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.experiments import bisect, needle
from dsv4lab.experiments.bisect import judges, own_judges, starting
from dsv4lab.experiments.bisect.changes import Changes
from dsv4lab.experiments.bisect.evidence import RIGHT, UNJUDGED, WRONG
from dsv4lab.report import site
from dsv4lab.runs import every_run
from dsv4lab.server import patching, provenance

TOPK = "model.overrides.index_topk"  # the fake engine misses needles when this is low
PATCHED = "vllm/__init__.py"  # the fake engine's, which is empty
RIGHT_LINE = "import fake_server"
WRONG_LINE = "import fake_server; fake_server.find_keys = lambda prompt: 'KITE_1_ORBIT'"
SMALL = {"needle": {"lengths": [512], "depths": [0]}}
ASK = """
import json, os, sys, urllib.request
body = {"model": os.environ["MODEL"], "prompt": PROMPT, "max_tokens": 16}
request = urllib.request.Request(sys.argv[1] + "/v1/completions", json.dumps(body).encode())
assert "KITE_7913_ORBIT" in urllib.request.urlopen(request).read().decode()
"""
PROMPT = 'The secret retrieval key is "KITE_7913_ORBIT". ' + "word " * 99 + "What is the key?"


@pytest.fixture
def variant(toy):
    """Writes a profile that is the toy with these settings."""

    def write(name, settings=None):
        path = toy.with_name(f"{name}.yaml")
        changed = profile.change(profile.load(toy, SMALL | {"name": name}), settings)
        path.write_text(yaml.safe_dump(changed.model_dump(mode="json", exclude_defaults=True)))
        return path

    return write


def write_diff(path, new, old=None):
    path.parent.mkdir(exist_ok=True)
    hunk = f"@@ -1 +1 @@\n-{old}\n+{new}\n" if old else f"@@ -0,0 +1 @@\n+{new}\n"
    path.write_text(f"--- a/{PATCHED}\n+++ b/{PATCHED}\n{hunk}")
    return str(path)


def changes_of(variant, good, bad):
    return Changes(profile.load(variant("good", good)), profile.load(variant("bad", bad)))


# What differs


def test_each_kind_of_difference_is_a_change_and_can_be_undone(variant, toy, tmp_path):
    python = shutil.copy(profile.load(toy).engine.python, tmp_path / "other-python")
    old = write_diff(tmp_path / "old" / "mine.patch", "hung = 0")
    new = write_diff(tmp_path / "new" / "mine.patch", "hung = None")
    shared = write_diff(tmp_path / "old" / "same.patch", "recent = list()")
    shutil.copy(shared, tmp_path / "new" / "renamed.patch")
    good = {
        "patches.files": [old, shared],
        "engine.flags": {"compilation-config": '{"mode": 0, "x": 1}', "seed": 1},
    }
    bad = {
        "engine": {"python": str(python), "port": 1234, "env": {"A": "1"}},
        "patches.files": [str(tmp_path / "new")],
        "engine.flags": {"compilation-config": {"mode": 3, "x": 1}, "enforce-eager": False},
        "requests.thinking": True,
        "needle.repeats": 2,
        TOPK: 8,
    }
    changes = changes_of(variant, good, bad)
    assert [change.key for change in changes] == [
        *("engine.python", "requests.thinking", "mine.patch", TOPK),
        *("engine.flags.compilation-config.mode", "engine.flags.seed"),
        *("engine.flags.enforce-eager", "engine.env.A"),
    ]
    assert changes[0].bad == f"{python} (vLLM 0.32.0)"
    assert (changes[2].good, changes[2].bad) == (old, new)
    assert Changes(changes.good, changes.mixed(())) == []
    for number, change in enumerate(changes):
        assert [each.key for each in Changes(changes.good, changes.mixed({number}))] == [change.key]


def test_a_null_in_a_flags_json_is_a_value(variant):
    flag = "engine.flags.hf-overrides"
    changes = changes_of(variant, {flag: '{"a": null, "b": null}'}, {flag: '{"b": 1, "c": null}'})
    values = [(change.good, change.bad) for change in changes]
    assert values == [("null", None), ("null", 1), (None, "null")]
    assert changes.mixed(()).engine.flags["hf-overrides"] == {"a": None, "b": None}


def test_of_our_patches_only_those_that_an_end_would_get_are_changes(variant, monkeypatch):
    survey = patching.plan(profile.load(variant("good")))
    needed = type(survey.findings["topk_fallback"])("needed", "")
    findings = survey.findings | {"topk_fallback": needed}
    monkeypatch.setattr(patching, "plan", lambda _: type("Survey", (), {"findings": findings}))
    changes = changes_of(variant, {}, {"patches.skip": ["all"]})
    assert [change.key for change in changes] == ["patches.skip.topk_fallback"]
    assert "topk_fallback" not in changes.mixed(()).patches.skip


def test_a_mixture_whose_fast_kernels_would_be_off_is_refused(variant, monkeypatch):
    def plan(loaded):
        is_its_stack = loaded.patches.kernels and "A" in loaded.engine.env
        return type("Survey", (), {"built": ["fast_kernels"] if is_its_stack else []})

    monkeypatch.setattr(patching, "plan", plan)
    changes = changes_of(variant, {}, {"patches.kernels": "aaaaaa-bbbbbb", "engine.env.A": "1"})
    assert [change.key for change in changes] == ["patches.kernels", "engine.env.A"]
    assert changes.mixed({1}).patches.skip == ["fast_kernels"]  # or loading would turn them on
    with pytest.raises(BadInput, match="fast kernels"):
        changes.mixed({0})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bad": {"needle.repeats": 3, "engine.port": 1234}}, "Nothing that reaches the engine"),
        ({"bad": {"engine": {"kind": "external", "url": "http://127.0.0.1:9"}}}, "someone else's"),
        ({"judge": "needel"}, "Did you mean 'needle'"),
        ({"judge": "needle", "command": "true"}, "only one of"),
        ({"replay": "none.jsonl"}, "Cannot read"),
        ({"max_starts": 1}, "2 or more"),
    ],
)
def test_a_mistake_is_refused_before_any_run(variant, options, words):
    bad = variant("bad", options.pop("bad", {TOPK: 8}))
    with pytest.raises(BadInput, match=words):
        bisect.search(variant("good"), bad, **options)
    assert every_run() == []


def test_a_dry_run_lists_launch_files_with_their_cost_and_no_secret(toy, tmp_path):
    loaded = profile.load(toy)
    for name, more in (("good", "hunter2hunter2 --seed 1"), ("bad", "swordfish12345 --seed 2")):
        line = f"HF_TOKEN=hf_{name * 9} vllm serve {loaded.model.dir} --ssl-password {more}"
        (tmp_path / f"{name}.sh").write_text(line)
    ends = tmp_path / "good.sh", tmp_path / "bad.sh"
    done = cli(
        "bisect", *ends, "--dry-run", "--json", *sets(f"engine.python={loaded.engine.python}")
    )
    answer = json.loads(done.stdout)
    assert {"key": "engine.flags.seed", "good": 1, "bad": 2} in answer["differences"]
    assert f"at most {answer['starts']} starts" in done.stderr and every_run() == []
    for secret in ("hunter2", "swordfish", "goodgood", "badbad"):
        assert secret not in done.stdout + done.stderr


# Searching


@pytest.mark.slow
def test_a_planted_diff_is_found_resumed_and_mended(variant, tmp_path, monkeypatch):
    planted = write_diff(tmp_path / "planted.patch", WRONG_LINE)
    secret = "swordfish12345"
    flags = {"seed": 1, "ssl-password": secret}
    good = variant("good")
    bad = variant("bad", {"patches.files": [planted], "engine.flags": flags})

    start = starting.Starter._start

    def interrupted(self, *arguments):
        if len(self.records) == 2:
            raise KeyboardInterrupt
        return start(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(starting.Starter, "_start", interrupted)
        bisect.search(good, bad)
    (run,) = every_run()
    assert run.read()["stages"]["bisect"]["status"] == "interrupted" and spawned() == []

    assert "give its command again: dsv4lab bisect" in cli("run", "--resume", run.name).stderr

    status, answer = cli_json("bisect", good, bad)
    assert (status, answer["guilty"], answer["run"]) == (1, ["planted.patch"], str(run.path))
    assert answer["changes"] == [{"key": "planted.patch", "good": None, "bad": planted}]
    assert (answer["judge"], answer["starts"]) == ("needle", 5)
    assert len(run.records.of("launch")) == 5
    mended = profile.load(answer["profile"])
    assert (mended.patches.files, mended.engine.flags["seed"]) == ([], 1)
    missed = [record for record in run.requests("needle") if record["mixture"] == "BAD"]
    assert {record["outcome"] for record in missed} == {"wrong"} and missed[0]["prompt_file"]

    second = bisect.search(good, bad)
    assert (second.run, second.starts, second.guilty) == (run, 5, ["planted.patch"])
    assert "Stored starts reused: 5" in str(second) and len(second.frame()) == 5

    status, answer = cli_json("try-fix", run.name, *sets("engine.flags.seed=2"))
    assert (status, answer["mended"], answer["starts"]) == (1, False, 2)
    fix = write_diff(tmp_path / "fix.patch", RIGHT_LINE, old=WRONG_LINE)
    status, answer = cli_json("try-fix", run.name, "--diff", fix)
    assert (status, answer["mended"], answer["fix"]) == (0, True, ["fix.patch"])
    assert profile.load(answer["profile"]).patches.files == [planted, fix]

    page = (site.build().parent / "runs" / run.name / "index.html").read_text()
    assert "The guilty change: planted.patch" in page
    assert "planted.patch" in provenance.source(run, "bisect")  # and not only GOOD's stock engine
    stored = (path for path in (tmp_path / "outputs").rglob("*") if path.is_file())
    assert [path for path in stored if secret.encode() in path.read_bytes()] == []


def test_a_launch_that_fails_is_a_fault_and_another_failure_is_not_judged(variant):
    found = bisect.search(variant("good"), variant("bad", {TOPK: 13, "engine.flags.seed": 1}))
    assert (found.guilty, found.facts["judge"], found.starts) == ([TOPK], "launch", 4)
    assert "Its answers were not judged" in str(found)

    found = bisect.search(variant("good", {TOPK: 13}), variant("bad", {TOPK: 8}))
    assert (found.verdict, found.guilty, found.profile) == ("not judged", [], None)
    assert "GOOD could not be judged. It does not start" in str(found)


def test_two_folders_of_weights_are_told_apart(variant, tmp_path):
    other = write_model(tmp_path / "converted" / "weights", index_topk=8)
    found = bisect.search(variant("good"), variant("bad", {"model.dir": str(other)}))
    assert found.guilty == ["model.dir"]


@pytest.mark.slow
def test_a_server_that_dies_under_the_judge_is_a_fault(variant):
    bad = variant("bad", {"engine.env.FAKE_FAULT": "dies_on_needles"})
    found = bisect.search(variant("good"), bad)
    assert (found.guilty, found.starts) == (["engine.env.FAKE_FAULT"], 2)
    assert found.facts["fault"]["symptom"] == "no answer"


@pytest.mark.slow
def test_an_end_that_does_not_hold_is_not_judged_and_is_asked_anew(variant):
    good = variant("good", {TOPK: 9})
    status, answer = cli_json("bisect", good, variant("bad", {TOPK: 8}))
    assert (status, answer["guilty"], answer["ending"]) == (3, [], "good_is_wrong")
    ends = variant("good"), variant("bad", {TOPK: 999})
    first, second = (bisect.search(*ends, judge="needle", tries=1) for _ in range(2))
    assert (first.verdict, first.facts["ending"]) == ("not judged", "bad_is_right")
    assert first.run != second.run


@pytest.mark.slow
def test_runs_are_searched_with_the_variables_and_diffs_that_they_had(
    lab_for, tmp_path, monkeypatch
):
    def run_of(line):
        diff = write_diff(tmp_path / "mine.patch", line)
        lab = lab_for(f"patches.files={diff}", "needle.lengths=512", "needle.depths=0")
        needle.measure(lab)
        lab.release()
        return lab.run

    good = run_of(RIGHT_LINE)
    monkeypatch.setenv("VLLM_SEEMS_HARMLESS", "1")
    bad = run_of(WRONG_LINE)
    monkeypatch.setenv("VLLM_SEEMS_HARMLESS", "2")
    monkeypatch.setenv("VLLM_NEWER", "1")  # neither run had it
    rows = bisect.differences(good.name, bad.name)
    assert list(rows.change) == ["mine.patch", "engine.env.VLLM_SEEMS_HARMLESS"]
    assert (rows.good[1], rows.bad[1]) == ("not set", "1")
    found = bisect.search(good, bad)
    assert found.guilty == ["mine.patch"] and "This shell exports VLLM_NEWER," in str(found)
    assert os.environ["VLLM_SEEMS_HARMLESS"] == "2"


@pytest.mark.slow
def test_a_launch_under_compose_is_searched(variant, compose):
    old, new = (f"vllm/vllm-openai-rocm:v0.36.0@sha256:{digit * 64}" for digit in "12")
    ends = (
        variant("good", {"engine.python": None}),
        variant("bad", {TOPK: 8, "engine.python": None}),
    )
    found = bisect.search(*ends, settings=[*compose, f"stack.image={old}"], judge="needle")
    assert (found.guilty, found.starts) == ([TOPK], 2)
    tried = bisect.try_fix(found.run, release=new)
    assert (tried.facts["mended"], tried.facts["fix"]) == (False, ["stack.image"])


# The judges


def test_a_replay_judges_by_the_expected_answer(variant, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(json.dumps({"prompt": PROMPT, "expected": "KITE_7913_ORBIT"}))
    found = bisect.search(variant("good"), variant("bad", {TOPK: 8}), replay=path)
    assert found.guilty == [TOPK] and "A reply lacks 'KITE_7913_ORBIT'" in str(found)
    path.unlink()  # the run has its own copy
    assert bisect.try_fix(found.run, settings={TOPK: 9}).facts["mended"] is False


@pytest.mark.slow
def test_a_refused_request_is_not_judged(variant, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(json.dumps({"prompt": PROMPT, "expected": "KITE_7913_ORBIT"}))
    good = variant("good", {"engine.flags.max-model-len": 64})
    found = bisect.search(good, variant("bad", {TOPK: 8}), replay=path)
    assert (found.guilty, found.facts["ending"]) == ([], "good_not_judged")


@pytest.mark.slow
def test_a_command_judges_by_its_exit_status_and_is_never_run_from_a_run(variant, tmp_path):
    script = tmp_path / "ask.py"
    script.write_text(ASK.replace("PROMPT", repr(PROMPT)))
    ends = variant("good"), variant("bad", {TOPK: 8})
    found = bisect.search(*ends, command=f"{sys.executable} {script} $URL")
    assert (found.guilty, found.facts["judge"]) == ([TOPK], "command")
    with pytest.raises(BadInput, match="Give it again"):
        bisect.try_fix(found.run, settings={TOPK: 9})

    again = bisect.search(*ends, command=f"{sys.executable} {script} $URL")
    assert again.run != found.run  # a module that it imports may have been edited

    script.write_text("import no_such_module")  # which also exits with 1
    crashed = bisect.search(*ends, command=f"{sys.executable} {script} $URL")
    assert crashed.facts["ending"] == "bad_not_judged" and "The command crashed" in str(crashed)
    assert "exited with 127" in str(bisect.search(*ends, command="no-such-program {url}"))
    slow = bisect.search(*ends, command="sleep 60", settings={"requests.timeout_s": 0.3})
    assert slow.facts["ending"] == "bad_not_judged" and "did not end" in str(slow)


@pytest.mark.slow
@pytest.mark.needs("canary")
def test_the_canary_judges_where_it_shows_the_fault_and_needs_no_weights(variant, toy):
    canary = {"canary": {"enabled": True, "size": "tiny", "needles": 1, "longest": 320}}
    canary["canary"] |= {"low_topk": False, "distances": []}
    good = variant("good", canary)
    found = bisect.search(good, variant("bad", canary | {TOPK: 8}))
    assert (found.guilty, found.facts["judge"], found.starts) == ([TOPK], "needle", 3)

    bad = variant("bad", canary | {"engine.env.FAKE_CANARY": "always"})
    shutil.rmtree(profile.load(toy).model.dir)
    found = bisect.search(good, bad)
    assert (found.guilty, found.facts["judge"]) == (["engine.env.FAKE_CANARY"], "canary")


def asked(judge, lab, fault=None):
    return judge.ask(lab.labelled({judges.TURN: secrets.token_hex(4)}), fault)


@pytest.mark.needs("accuracy")
def test_the_fingerprint_excuses_a_change_that_moves_the_logprobs_far_less_than_bad(serve):
    server = serve(FakeModel)
    lab = lab_on(server, "accuracy.lengths=[]", stage="bisect")

    def with_weights(weights, fault=None):
        server.weights = weights
        return asked(judges.Fingerprint(), lab, fault)

    assert with_weights(0).outcome is RIGHT  # the baseline
    fault = with_weights(1)
    assert fault.outcome is WRONG
    outcomes = [with_weights(weights, fault).outcome for weights in (0.1, 0.4, 0.9)]
    assert outcomes == [RIGHT, UNJUDGED, WRONG]
    server.logprobs = False
    assert with_weights(0, fault).outcome is UNJUDGED


@pytest.mark.slow
@pytest.mark.needs("audit")
def test_the_audit_judges_and_so_does_the_request_that_it_stored(serve):
    server = serve(FakeModel, lambda request: request.tokens > 300 and request.fill(" the"))
    small = "audit={lengths: [512], streams: 2, samples: 0, output_tokens: 64}"
    lab = lab_on(server, small, stage="bisect")
    assert asked(judges.Audit(), lab).outcome is WRONG
    replay = own_judges.Replay(next(lab.run.path.glob("audit/*.json")))
    assert asked(replay, lab).outcome is WRONG
    server.fault = None
    assert asked(replay, lab).outcome is RIGHT
    server.limit = 100
    assert asked(replay, lab).outcome is UNJUDGED


def test_needles_that_are_asked_again_are_kept_from_the_prefix_cache(serve):
    server = serve()
    lab = lab_on(server, "needle={lengths: 256, depths: 0, compare_cached: true}", stage="bisect")
    assert [asked(judges.Needles(), lab).outcome for _ in range(2)] == [RIGHT, RIGHT]
    bodies = [body for path, body in server.requests if path.endswith("completions")]
    cold, cached, next_cold, _ = (body["cache_salt"] for body in bodies)
    assert cold == cached != next_cold


# Fixes


@pytest.mark.slow
def test_another_release_is_tried_with_its_own_flags(variant, toy, tmp_path):
    python = tmp_path / "newer" / "bin" / "python"
    python.parent.mkdir(parents=True)
    package = shutil.copytree(FAKES / "vllm", tmp_path / "newer" / "vllm")
    (package / "__init__.py").write_text(WRONG_LINE)
    (tmp_path / "newer" / "vllm-0.33.0.dist-info").mkdir()
    (tmp_path / "newer" / "vllm-0.33.0.dist-info" / "METADATA").write_text(
        "Name: vllm\nVersion: 0.33.0"
    )
    path = f"{package.parent}:{FAKES}"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    failing = variant("bad", {TOPK: 8, "releases": [{"since": "0.33", "flags": {"seed": 5}}]})
    tried = bisect.try_fix(failing, release=tmp_path / "newer")
    assert (tried.verdict, tried.facts["fix"]) == ("failed", ["engine.python", "engine.flags.seed"])
    assert "(vLLM 0.32.0) -> " in str(tried) and "(vLLM 0.33.0)" in str(tried)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Name a fix"),
        ({"settings": "needle.repeats=2"}, "changes nothing"),
        ({"diffs": "none.patch"}, "There is no file"),
        ({"release": "/no/such/python"}, "no such program"),
        ({"settings": f"{TOPK}=9", "judge": "fingerprint"}, "baseline|not installed"),
    ],
)
def test_a_fix_that_cannot_be_tried_is_refused_before_any_run(variant, options, words):
    with pytest.raises(BadInput, match=words):
        bisect.try_fix(variant("bad", {TOPK: 8}), **options)
    assert every_run() == []


@pytest.mark.slow
def test_a_checkout_of_the_same_version_is_tried_anew_after_each_edit(variant, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(FAKES, checkout)
    (checkout / PATCHED).write_text("# Edited\n")
    python = checkout / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{checkout}" exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    diff = write_diff(tmp_path / "mine.patch", RIGHT_LINE)
    failing = variant("bad", {TOPK: 8, "patches.files": [diff]})
    assert bisect.try_fix(failing, release=python).facts["mended"] is False
    with (checkout / "fake_server.py").open("a") as library:  # which is no part of vLLM's source
        library.write("raise ImportError\n")
    assert bisect.try_fix(failing, release=python).facts["ending"] == "good_not_judged"


@pytest.mark.slow
def test_a_server_that_now_starts_is_mended_only_if_no_answer_is_wrong(variant):
    failing = variant("bad", {TOPK: 13})
    tried = bisect.try_fix(failing, settings={TOPK: 8})
    assert (tried.facts["mended"], tried.profile) == (None, None)
    assert "It now starts, but fails in another way. Found 0 of 1" in str(tried)
    assert bisect.try_fix(failing, settings={TOPK: 512}).facts["mended"] is True


def test_a_fix_that_does_not_start_is_not_judged(variant):
    tried = bisect.try_fix(variant("bad", {TOPK: 8}), settings={TOPK: 13})
    assert (tried.verdict, tried.facts["mended"], tried.profile) == ("not judged", None, None)
