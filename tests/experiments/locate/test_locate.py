"""The verdicts of `locate`, on a fake engine. test_rehearsal.py has the observer in real vLLM."""

import ast
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fake_model import FakeModel
from helpers import ROOT, cli, sets, spawned
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.client import replay
from dsv4lab.client.reply import Reply
from dsv4lab.errors import BadInput
from dsv4lab.experiments import locate
from dsv4lab.experiments.locate import asking, examining, observations, plans, records
from dsv4lab.lab import replaying
from dsv4lab.patches import observer
from dsv4lab.report import bug_report
from dsv4lab.runs import every_run

EAGER = "engine.flags.enforce-eager=true"
NEAR = "canary.distances=[]"
PARIS = {"prompt": "The capital of France is", "max_tokens": 4}
LONG = {"prompt": "word " * 300 + PARIS["prompt"], "max_tokens": 4, "expected": "Paris"}
REPEATS_GO_WRONG = "engine.env.FAKE_FAULT=wrong_when_repeated"


@pytest.fixture(autouse=True)
def no_wait_for_the_log(monkeypatch):
    monkeypatch.setattr(asking, "LOG_DELAY_S", 0)


@pytest.fixture
def located(lab_for, tmp_path):
    """The conclusion on the canary's questions, or on `requests`."""

    def run(*settings, observer="", canary="", requests=None):
        faults = (f"engine.env.FAKE_OBSERVER={observer!r}", f"engine.env.FAKE_CANARY={canary!r}")
        lab = lab_for("canary.size=tiny", *faults, *settings, stage="locate")
        if requests:
            (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
            planned = [plans.of_replay(lab, replay.read(tmp_path / "requests.jsonl"))]
        else:
            planned = pytest.importorskip("dsv4lab.experiments.locate.of_canary").plans(lab)
        lab.results.begin()
        run.result = examining.examine(lab, planned)
        assert spawned() == []
        stored = lab.evidence.settle(locate.conclude(run.result))
        run.starts = len(lab.run.records.of("launch"))
        return stored["verdict"], " ".join(line["text"] for line in stored["lines"])

    return run


def test_a_sound_server_passes_after_each_condition_was_tried(located):
    mtp = "engine.flags.speculative-config={method: mtp, num_speculative_tokens: 1}"
    verdict, said = located(EAGER, mtp, "model.overrides.index_topk=4096")
    assert (verdict, located.starts) == ("passed", 2), said
    assert "Does not apply: the real model, and prompts beyond 3," in said
    assert "config.json's index_topk. The canary cannot be served with that" in said
    needs = [asked.round.needs for asked in located.result.rounds]
    assert needs == [None, "selection", "cache hit", "batch", "drafts", None]
    assert located.result.records[-1]["is_far"]


def test_the_first_operator_is_named_drawn_and_reported(located, tmp_path):
    verdict, said = located(EAGER, observer="off far", canary="past4")
    assert verdict == "failed"
    assert "is attention, the sparse attention: layer 2, in decoding, from token 300" in said
    assert "blocks beyond 8 GiB" in said and "Also off, later: experts" in said
    assert "Not judged" not in said
    assert list(locate.table(located.result).layers_off) == ["", "2", "3", ""]
    assert len(locate.exhibits.by_layer(located.result).axes) == 3

    bug_report.write(every_run()[0], tmp_path / "report")
    issue = (tmp_path / "report" / "issue.md").read_text()
    assert "attention, layer 2, decode: distance 0.5 (limit 0.03), from position 300" in issue
    assert "SERVER_LOG" in issue and "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS" not in issue


@pytest.mark.parametrize(
    ("settings", "fault", "expected"),
    [
        ((EAGER,), "always", "No operator is beyond its limit"),
        ((EAGER,), "unobserved", "goes away under observation, which waits"),
        ((), "graphs", "goes away under observation, and also with enforce-eager"),
    ],
)
def test_a_wrong_answer_with_no_guilty_operator_fails(located, settings, fault, expected):
    verdict, said = located(NEAR, *settings, canary=fault)
    assert verdict == "failed" and expected in said


@pytest.mark.parametrize(
    ("observer", "canary", "expected"),
    [
        ("gap", "", "In layer 1, the routed experts could not be compared"),
        ("no_logits", "", "The logits of some tokens were not seen"),
        ("stops", "", "OutOfMemoryError"),
        ("serial", "", "several prompts at once. The condition"),
        ("", "uncached", "a needle from the prefix cache. The condition"),
    ],
)
def test_what_was_not_examined_does_not_pass(located, observer, canary, expected):
    verdict, said = located(EAGER, NEAR, observer=observer, canary=canary)
    assert verdict == "not judged" and expected in said, said


def test_an_observer_that_sees_nothing_does_not_pass(located):
    verdict, said = located(EAGER, observer="blind", requests=[PARIS])
    assert verdict == "not judged" and "The observer saw 0 of" in said


def test_lines_that_reach_the_log_after_the_reply_are_waited_for(located, monkeypatch):
    monkeypatch.setattr(asking, "LOG_DELAY_S", 30)
    verdict, said = located(EAGER, observer="late_logits", requests=[PARIS])
    assert verdict == "passed", said


@pytest.mark.parametrize("break_off", ["stops", "gap", "no_logits", "Ctrl-C"])
def test_rounds_that_share_a_cache_are_resumed_together(break_off, lab_for, tmp_path, monkeypatch):
    disturbed = tmp_path / "disturbed"
    disturbed.touch()
    faults = ("engine.env.FAKE_OBSERVER=disturbed", f"engine.env.FAKE_DISTURBED={disturbed}")
    lab = lab_for(EAGER, *faults, stage="locate")
    caches = {"apart": "a", "first": "b", "second": "b"}
    rounds = [
        plans.Round(name, [plans.Question(PARIS | {"prompt": name}, lambda _: True, None)], cache)
        for name, cache in caches.items()
    ]

    def newly_observed():
        before = len(lab.run.records.of("locate"))
        result = examining.examine(lab, [plans.Plan(lab, lambda _: rounds)])
        new = lab.run.records.of("locate")[before:]
        return [r["round"] for r in new if "observation" in r], locate.conclude(result).verdict

    if break_off == "Ctrl-C":
        send = asking._at_once

        def interrupted(endpoint, bodies):
            if bodies[0]["prompt"] == "second":
                raise KeyboardInterrupt
            return send(endpoint, bodies)

        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(asking, "_at_once", interrupted)
            newly_observed()
    else:
        disturbed.write_text(break_off)
        assert newly_observed() == (["apart", "first", "second"], "not judged")
        disturbed.write_text("")
    assert newly_observed() == (["first", "second"], "passed")
    assert newly_observed() == ([], "passed")


def test_an_edited_file_is_judged_afresh_and_an_earlier_failure_stands(lab_for, tmp_path):
    lab = lab_for(EAGER, "engine.env.FAKE_OBSERVER=''", REPEATS_GO_WRONG, stage="locate")

    def verdict(*requests):
        files.write_json(tmp_path / "requests.json", requests)
        plan = plans.of_replay(lab, replay.read(tmp_path / "requests.json"))
        return locate.conclude(examining.examine(lab, [plan])).verdict

    assert verdict(PARIS) == "passed"
    assert verdict(PARIS | {"expected": "Rome"}) == "failed"
    assert verdict(PARIS | {"expected": "Paris"}) == "passed"
    assert verdict(PARIS, LONG) == "passed"
    assert verdict(LONG, LONG) == "failed"
    assert verdict(PARIS, LONG) == "not judged"


def test_an_answer_that_may_yet_hold_what_is_expected_does_not_pass():
    answers = [{"text": "It is 3", "expected": "391", "is_right": None}]
    record = {"error": None, "of_the_canary": False, "answers": answers}
    assert "Raise max_tokens" in records.lacking(record)
    answers[0]["expected"] = None
    assert records.lacking(record) is None
    assert "without logprobs" in records.lacking(record | {"of_the_canary": True})


def test_a_server_that_does_not_start_is_a_failure_with_its_cause(located):
    verdict, said = located("engine.env.FAKE_FAULT=exit", requests=[PARIS])
    assert verdict == "failed" and "kv_budget" in said


def test_a_wrong_replay_gives_a_script_that_shows_it(located, serve, tmp_path):
    verdict, _ = located(EAGER, observer="off", requests=[PARIS | {"expected": "391"}])
    assert verdict == "failed"
    bug_report.write(every_run()[0], tmp_path / "report")
    script = [sys.executable, tmp_path / "report" / "repro.py"]
    cut_off = {"content": "It is 39", "finish": "length"}
    for answer, status in (("Paris", 1), ("3910", 1), ("391", 0), (cut_off, 3)):
        url = serve(answer=lambda prompt, answer=answer: answer).url
        assert subprocess.run([*script, url], capture_output=True).returncode == status


def test_a_report_is_of_the_last_requests_and_needs_their_cache_hit(lab_for, serve, tmp_path):
    lab = lab_for(EAGER, "engine.env.FAKE_OBSERVER=''", REPEATS_GO_WRONG, stage="locate")
    for requests in ([PARIS | {"expected": "a typo"}], [LONG, LONG]):
        files.write_json(tmp_path / "requests.json", requests)
        plan = plans.of_replay(lab, replay.read(tmp_path / "requests.json"))
        lab.results.begin()
        lab.evidence.settle(locate.conclude(examining.examine(lab, [plan])))
    written = bug_report.write(lab.run, tmp_path / "report")
    assert "a typo" not in written.files[0].read_text()
    script = [sys.executable, tmp_path / "report" / "repro.py"]
    for caches, status in ((True, 0), (False, 3)):
        url = serve(FakeModel, caches=caches).url
        assert subprocess.run([*script, url], capture_output=True).returncode == status


def test_a_rare_fault_gets_a_script_that_asks_often(located, tmp_path):
    rare = {"rounds": [[{"body": PARIS, "key": "Paris"}]], "tries": 25}
    verdict, _ = located(EAGER, "engine.env.FAKE_FAULT=wrong_in_one_of_twenty", requests=[rare])
    assert verdict == "failed"
    bug_report.write(every_run()[0], tmp_path / "report")
    assert "'tries': 64," in (tmp_path / "report" / "repro.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mini",), "has none"),
        (("dsw", *sets("engine.flags.load-format=dummy")), "load-format=dummy"),
        (("dsw", "--needle", "8K", "--replay", "x"), "not both"),
        (("dsw", *sets("engine.flags.pipeline-parallel-size=2")), "pipeline-parallel-size"),
    ],
)
def test_a_mistake_is_named_before_a_run_is_made(arguments, message):
    done = cli("locate", *arguments)
    assert done.returncode == 2 and message in done.stderr and every_run() == []


def test_an_engine_that_cannot_take_the_observer_is_refused(toy):
    with pytest.raises(BadInput, match="cannot go into this vLLM"):
        examining.require_observable(profile.load(toy))


@pytest.mark.parametrize(
    ("text", "finish", "outcome"),
    [
        (" Paris, of", "length", "pass"),
        (" Par", "length", "cut_off"),
        (" Par", "stop", "wrong"),
        (" Rome, of", "length", "wrong"),
    ],
)
def test_an_answer_that_was_cut_while_it_could_be_right_is_not_wrong(text, finish, outcome):
    request = replay.request_of(PARIS | {"expected": "Paris"}, "a test")
    reply = Reply(text=text, finish_reason=finish)
    assert replaying.judged(request, reply, "strong")[1] == outcome


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        *((text, "pass") for text in ("391", "It is 391.", "391, then", "答案是391。")),
        *((text, "wrong") for text in ("3910", "1391", "391.5", "0.391", "1,391")),
    ],
)
def test_an_expected_number_is_not_found_inside_another(text, outcome):
    request = replay.request_of(PARIS | {"expected": "391"}, "a test")
    assert replaying.judged(request, Reply(text=text, finish_reason="stop"), "strong")[1] == outcome


def test_a_step_that_another_client_shares_stops_the_observer(monkeypatch):
    class Observer:
        problem = None

        def __init__(self, worker):
            worker.observer = self

        def expect(self, round):
            self.round = round

    monkeypatch.setitem(
        sys.modules, f"{observer.__name__}.hooks", SimpleNamespace(Observer=Observer)
    )
    execute = observer.observing(lambda worker, scheduled: "done")
    worker = SimpleNamespace(observer=None)

    def step(*ids):
        assert execute(worker, SimpleNamespace(num_scheduled_tokens=ids)) == "done"
        return worker.observer and (worker.observer.round, bool(worker.observer.problem))

    assert step("cmpl-other") is None
    assert step("cmpl-dsv4lab-observe-a1-0") == ("a1", False)
    assert step("cmpl-other") == (None, False)
    assert step("cmpl-dsv4lab-observe-a1-0", "cmpl-other") == ("a1", True)


READINGS = st.lists(
    st.builds(
        dict,
        operator=st.sampled_from(["norm", "experts"]),
        layer=st.integers(0, 1),
        token=st.none() | st.integers(0, 9),
        distance=st.floats(0, 9),
    ),
    min_size=1,
)


@given(READINGS)
def test_steps_are_merged_and_the_earliest_fault_comes_first(drawn):
    logged = [
        each
        | {"condition": "decode", "tokens": 2, "off": int(each["token"] is not None), "limit": 1}
        for each in drawn
    ]
    lines = [json.dumps({"round": "a", "readings": [each]}) for each in logged]
    lines.append(json.dumps({"round": "b", "gap": ["norm", 0]}))
    log = "".join(f"(Worker pid=1) dsv4lab observed {line}\n" for line in lines).encode()
    observation = observations.gathered(observations.lines_of(log, "a"), ranks=1)
    readings = observation["readings"]
    assert sum(each["tokens"] for each in readings) == 2 * len(logged) and not observation["gaps"]
    assert max(each["distance"] for each in readings) == max(each["distance"] for each in logged)
    off = [(each["operator"], each["layer"]) for each in logged if each["off"]]
    assert [(r["operator"], r["layer"]) for r in observations.off(observation)] == [
        *dict.fromkeys(off)
    ]


def test_a_silent_rank_or_a_damaged_line_is_noticed():
    step = {"round": "a", "rank": 0, "tokens": 5, "requests": 1, "drafts": 0}
    log = f"dsv4lab observed {json.dumps(step)}\n".encode()
    assert observations.gathered(observations.lines_of(log, "a"), ranks=1)["tokens"] == 5
    assert observations.gathered(observations.lines_of(log, "a"), ranks=2)["tokens"] == 0
    for damaged in (b'{"round":"a","readINFO: {x}', b'{"round":"a","readINFO: x'):
        lines = observations.lines_of(log + b"dsv4lab observed " + damaged + b"\n", "a")
        assert "damaged" in observations.gathered(lines, ranks=1)["problem"]


def test_each_operator_of_the_observer_has_its_words_and_its_row_in_the_manual():
    tree = ast.parse((ROOT / "dsv4lab/patches/observer/step.py").read_text())
    (limits,) = [node.value for node in tree.body if ast.unparse(node).startswith("LIMITS")]
    assert [key.value for key in limits.keys] == list(observations.OPERATORS)
    manual = (ROOT / "docs" / "locate.md").read_text()
    assert [name for name in observations.OPERATORS if f"`{name}`" not in manual] == []


@pytest.mark.slow
def test_the_references_notice_what_no_planted_fault_reaches(tmp_path):
    from harness import outcomes

    from dsv4lab.server.weights import canary

    canary.write("canary-tiny", tmp_path)
    variables = {"CHECKPOINT": str(tmp_path), "PATCHES": str(ROOT / "dsv4lab" / "patches")}
    found = outcomes("observed_parts", tmp_path, **variables)
    assert found and not any(found.values()), found
