"""The fingerprint, and lm-eval itself against a server on loopback."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from fake_model import FakeModel
from helpers import cli, lab_on, sets, snapshot
from hypothesis import given
from hypothesis import strategies as st
from servers import impossible_token

from dsv4lab import profile
from dsv4lab.client.logprobs import Step, disagree, distance
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import accuracy
from dsv4lab.experiments.accuracy import case_by_case, fingerprint, harness, scores
from dsv4lab.experiments.accuracy.task import Task
from dsv4lab.experiments.needle.indexer import idle_indexer
from dsv4lab.lab import Lab
from dsv4lab.report import compare

steps = st.dictionaries(st.sampled_from("abcdefg"), st.floats(-30, 0), min_size=1).map(
    lambda top: Step("a", top)
)


@given(steps, steps)
def test_the_distance_is_symmetric_bounded_and_zero_from_itself(first, second):
    assert distance(first, second) == pytest.approx(distance(second, first))
    assert 0 <= distance(first, second) <= 10
    assert distance(first, first) == 0 and not disagree(first, first)


def test_a_token_that_one_side_lacks_counts_as_that_sides_least_likely():
    first, second = Step("a", {"a": -1.0, "b": -2.0}), Step("a", {"a": -1.5, "c": -4.0})
    assert distance(first, second) == pytest.approx((0.5 + 2 + 0) / 3)


def examined(lab):
    result = accuracy.plan(lab)
    accuracy.take_fingerprint(result)
    accuracy.evaluate(result)
    return result, accuracy.conclude(result)


@pytest.fixture
def taken(serve):
    def take(against=None, fault=None, lengths=(512,), **habits):
        server = serve(FakeModel, fault, seed=next(seeds))
        vars(server).update(habits)
        settings = {"lengths": lengths, "against": against and str(against)}
        return examined(lab_on(server, f"accuracy={json.dumps(settings)}", stage="accuracy"))

    seeds = itertools.count()
    return take


@pytest.mark.parametrize(
    ("noise", "weights", "verdict"),
    [
        (0, 0, "no difference"),
        (0, 0.05, "changed"),
        (0.05, 0.05, "no difference"),
        (0.05, 1, "changed"),
    ],
)
def test_a_change_counts_beyond_the_noise_that_a_run_has_with_itself(
    taken, noise, weights, verdict
):
    first = taken(noise=noise)[0].lab.run
    result, conclusion = taken(first.path / "fingerprint.json", noise=noise, weights=weights)
    assert [part.part for part in result.parts] == [
        "short prefill",
        "short decode",
        "512 prefill",
        "512 decode",
    ]
    assert conclusion.verdict == ("passed" if verdict == "no difference" else "failed")
    rows = {row["what"]: row for row in compare.results(first, result.lab.run)}
    assert rows["fingerprint, short prefill"]["verdict"] == verdict
    assert len(accuracy.figure(result).legends[0].texts) == 3


def test_a_change_in_long_decoding_alone_is_named(taken):
    def fault(asked):
        if asked.tokens > 300:
            asked.top[1:] = [{word: p - 0.5 for word, p in top.items()} for top in asked.top[1:]]

    conclusion = taken(taken()[0].lab.run.name, fault, patience_s=0, echoes=False)[1]
    assert conclusion.lines[1].startswith("The model has changed in: 512 decode.")


def test_a_few_steps_over_the_limit_do_not_pass(taken):
    def fault(asked):
        if asked.prompt.endswith("In short,"):
            asked.top[5] = {word: p - 3 for word, p in asked.top[5].items()}

    conclusion = taken(taken()[0].lab.run.name, fault, patience_s=0)[1]
    assert (
        conclusion.verdict == "not judged"
        and "may have changed in: 512 decode" in conclusion.lines[1]
    )


def test_lengths_at_which_the_indexer_is_idle_are_warned_of():
    (line,) = idle_indexer(profile.load("dsw"), 16384)
    assert "up to 16,384 tokens" in line and idle_indexer(profile.load("dsw"), 16385) == []


def others_get_429(asked):
    if asked.body.get("stream"):
        asked.status = 429


@pytest.mark.parametrize(
    ("habits", "verdict", "said"),
    [
        ({}, "passed", "Does not apply: a change of the model. Nothing was compared."),
        ({"logprobs": False}, "skipped", "no logprobs"),
        ({"noise": 3}, "failed", "not agree with itself"),
        ({"fault": lambda asked: impossible_token(asked, 0.1)}, "failed", "It wrote ' zebra'"),
        ({"fault": lambda asked: asked.fill("")}, "failed", "has empty text"),
        ({"fault": lambda asked: asked.fill(" the")}, "failed", "has a loop"),
        ({"fault": lambda asked: setattr(asked, "status", 500)}, "failed", "got no answer"),
        ({"fault": lambda asked: setattr(asked, "status", 429)}, "not judged", "got no answer"),
        ({"fault": others_get_429}, "not judged", "load did not hold"),
    ],
)
def test_a_fingerprint_with_no_baseline_claims_what_it_examined(taken, habits, verdict, said):
    conclusion = taken(lengths=[], patience_s=0, **habits)[1]
    assert conclusion.verdict == verdict
    assert said in " ".join([*conclusion.lines, *conclusion.gaps()])


def test_noise_that_would_hide_a_change_gives_no_verdict(taken):
    first = taken(lengths=[], noise=0.3)[0].lab.run.name
    conclusion = taken(first, lengths=[], noise=0.3, weights=0.5)[1]
    assert conclusion.verdict == "not judged" and "could hide" in conclusion.gaps()[0]


def test_a_length_that_the_baseline_lacks_is_not_judged(taken):
    conclusion = taken(taken(lengths=[])[0].lab.run.name)[1]
    assert conclusion.verdict == "not judged" and "512 decode" in conclusion.gaps()[0]


@pytest.mark.parametrize("copied", [False, True])
def test_a_fingerprint_is_never_compared_with_its_own_answers(serve, tmp_path, copied):
    server = serve(FakeModel)
    lab = lab_on(server, "accuracy.lengths=[]", stage="accuracy")
    examined(lab)
    path = lab.run.path / fingerprint.FILE
    path = shutil.copy(path, tmp_path / "before.json") if copied else path
    before, server.weights = path.read_bytes(), 1
    again = Lab(lab.run, profile.change(lab.profile, {"accuracy.against": str(path)}), "accuracy")
    assert examined(again)[1].lines[1].startswith("The model has changed")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ('{"format": 2, "items": {}}', "see 'format'"),
        (None, "Cannot read"),
    ],
)
def test_a_wrong_file_to_compare_with_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "theirs.json").write_text(content)
    with pytest.raises(BadInput, match=message):
        fingerprint.load(tmp_path / "theirs.json")


@pytest.mark.parametrize(
    ("lost", "won", "verdict"),
    [
        (0, 0, "no difference"),
        (5, 0, "no difference"),
        (6, 0, "regression"),
        (420, 380, "too few runs"),
        (1, 9, "improvement"),
    ],
)
def test_only_the_cases_that_turned_decide(lost, won, verdict):
    old = [True] * lost + [False] * won + [True] * 1000
    new = [False] * lost + [True] * won + [True] * 1000
    sides = ({("t", n): right for n, right in enumerate(side)} for side in (old, new))
    row = case_by_case.turns(*sides).row()
    assert (row["first"], row["second"]) == (f"{sum(old)}/{len(old)}", f"{sum(new)}/{len(new)}")
    assert (row["verdict"], row["lost"], row["won"]) == (verdict, lost, won)


def scored(lab, right, asked=100, task="gsm8k", shots=8, flaw=None, baseline=None):
    metric = "exact_match,flexible-extract"
    same = {"task": task, "answer": "a a a", "flaw": flaw}
    cases = [
        harness._with_outcome(same | {"prompt": n, "scores": {metric: n < right}})
        for n in range(asked)
    ]
    evaluation = {"results": {task: {metric: right / asked}}, "shots": {task: shots}}
    theirs = baseline and {(task, n): n < baseline for n in range(asked)}
    return scores.conclude(lab, evaluation, cases, theirs)


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "dsv4", "ds-flash", "tinyllama"])
def test_a_name_neither_excuses_nor_accuses(serve, name):
    server = serve()
    server.model = name
    lab = lab_on(server)
    assert lab.endpoint.model == name
    assert [scored(lab, right).verdict for right in (94, 30)] == ["passed", "failed"]
    assert "reports 0.944" in scored(lab, 94).lines[1]


@pytest.mark.parametrize(
    ("setting", "score", "verdict"),
    [
        ("pass_mark=null", {"right": 30, "shots": 5}, "not judged"),
        ("pass_mark=null", {"right": 94, "shots": 5}, "passed"),
        ("pass_mark=null", {"right": 2, "asked": 3}, "not judged"),
        ("pass_mark=null", {"right": 94, "flaw": "a loop"}, "failed"),
        ("pass_mark=null", {"right": 30, "baseline": 30}, "failed"),
        ("pass_mark=0", {"right": 30}, "failed"),
        ("pass_mark=25%", {"right": 30}, "passed"),
        ("pass_mark=35%", {"right": 30}, "failed"),
        ("pass_mark=null", {"right": 30, "task": "mine"}, "not judged"),
        ("pass_mark=null", {"right": 30, "task": "mine", "baseline": 30}, "passed"),
        ("pass_mark=null", {"right": 30, "task": "mine", "baseline": 35}, "not judged"),
        ("pass_mark=null", {"right": 30, "task": "mine", "baseline": 40}, "failed"),
    ],
)
def test_a_score_passes_only_against_something(serve, setting, score, verdict):
    assert scored(lab_on(serve(), f"accuracy.{setting}"), **score).verdict == verdict


@pytest.mark.parametrize(
    ("scores", "metric", "outcome"),
    [
        ({"em,strict-match": 0, "em,flexible-extract": 1}, "em,flexible-extract", "pass"),
        ({"acc,none": 0, "flexible_acc,none": 1, "acc,inflexible": 1}, "acc,none", "wrong"),
        ({"f1,none": 0.5}, "f1,none", "done"),
        ({}, None, "done"),
    ],
)
def test_a_case_is_judged_by_a_lenient_filter_or_by_its_first_score(scores, metric, outcome):
    case = harness._with_outcome({"scores": scores})
    assert (case["metric"], case["outcome"]) == (metric, outcome)


def test_a_stand_in_has_no_score_to_reach(serve):
    assert scored(lab_on(serve(), "model.stand_in=true"), 0).verdict == "skipped"


@pytest.mark.parametrize(
    ("url", "direct"),
    [("http://0.0.0.0:8000", True), ("http://[::1]:8000", True), ("http://example.org", False)],
)
def test_lm_eval_reaches_this_machine_without_a_proxy(monkeypatch, url, direct):
    monkeypatch.setenv("no_proxy", "theirs")
    listed = harness._environment(url, offline=False)["no_proxy"].split(",")
    assert listed[0] == "theirs" and (urlsplit(url).hostname in listed) == direct


def test_lm_evals_progress_is_printed_and_its_first_error_is_returned(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("dsv4lab.base.progress.QUIET_S", 0.05)
    script = r"""printf 'Requesting API: 25%%|#| 3/12\rTraceback\n  here\nKeyError: a\n'; sleep 1
    printf '  there\nValueError: b\n'; exit 1"""
    error = harness._execute(["sh", "-c", script], dict(os.environ), tmp_path / "log")
    assert error == "KeyError: a" and "3 of 12 requests" in capsys.readouterr().out
    assert (tmp_path / "log").read_text().endswith("KeyError: a\n  there\nValueError: b\n")


def test_progress_bars_do_not_fill_lm_evals_log(tmp_path):
    script = "import time, tqdm\nfor _ in tqdm.trange(5, desc='Requesting API'): time.sleep(0.11)"
    env = harness._environment("http://127.0.0.1:8000", offline=True)
    assert harness._execute([sys.executable, "-c", script], env, tmp_path / "log") is None
    assert (tmp_path / "log").read_text().count("Requesting API") == 2  # its start and its end


@pytest.fixture
def sums(tmp_path):
    """A folder in GSM8K's form, with cases of our own."""
    for split, numbers in (("train", range(20, 30)), ("test", range(1, 13))):
        cases = (
            {
                "question": f"A shelf has {n} cups and gets 5 more. How many?",
                "answer": f"{n} + 5 = {n + 5}\n#### {n + 5}",
            }
            for n in numbers
        )
        (tmp_path / "sums").mkdir(exist_ok=True)
        (tmp_path / "sums" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return tmp_path / "sums"


def own_task(folder, *settings, **texts):
    for name, text in texts.items():
        (folder / f"{name}.yaml").write_text(text)
    loaded = profile.load("endpoint", [f"accuracy.task={folder / 'mine.yaml'}", *settings])
    return Task(loaded.accuracy)


def test_a_task_takes_in_the_files_that_it_includes_and_the_later_one_wins(tmp_path):
    texts = {"mine": "include: [a.yaml, b.yaml]\ntask: mine", "a": "task: a\nx: a\ny: a\nz: a"}
    texts |= {"b": "include: c.yaml\nx: b", "c": "x: c\ny: c"}
    config = own_task(tmp_path, **texts).config
    assert [config.get(key) for key in ("task", "x", "y", "z")] == ["mine", "b", "c", "a"]


def test_a_change_in_an_included_file_makes_another_task(tmp_path):
    before = own_task(tmp_path, mine="include: a.yaml\ntask: mine", a="doc_to_text: Q").content
    assert own_task(tmp_path).content == before
    assert own_task(tmp_path, a="doc_to_text: Question").content != before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("include: mine.yaml", "mine.yaml is included twice"),
        ("include: a.yaml", "mine.yaml is included twice"),
        ("include: gone.yaml", "Cannot read .*gone.yaml"),
        ("x: " + "[" * 5000, "nested too deeply"),
        ("test_split: test", "needs a name"),
    ],
    ids=["itself", "by way of another", "missing", "deep", "nameless"],
)
def test_a_faulty_task_file_is_refused_with_its_cause(tmp_path, sums, text, said):
    with pytest.raises(BadInput, match=said):
        own_task(tmp_path, f"accuracy.data_dir={sums}", mine=text, a="include: mine.yaml")


def adds(up_to):
    def answer(prompt):
        asked = re.findall(r"has (\d+) cups", prompt)
        return f" #### {int(asked[-1]) + 5 * (int(asked[-1]) <= up_to)}" if asked else "Paris"

    return answer


@pytest.mark.slow
def test_lm_eval_resumes_stores_each_case_and_scores_as_its_own_command(
    serve, sums, monkeypatch, tmp_path
):
    def answer(prompt):
        return {"status": 500} if dies and len(server.requests) > 5 else adds(9)(prompt)

    monkeypatch.setenv("VLLM_API_KEY", "very-private")
    dies, server = True, serve(answer=answer)
    settings = f"accuracy={{task: gsm8k, data_dir: {sums}, streams: 2}}"
    lab = lab_on(server, settings, stage="accuracy")
    with pytest.raises(Failed, match="stopped answering"):
        accuracy.evaluate(accuracy.plan(lab))
    dies, server.requests = False, []
    result = accuracy.plan(Lab(lab.run, lab.profile, "accuracy"))
    assert list(accuracy.evaluate(result).outcome) == ["pass"] * 9 + ["wrong"] * 3
    assert len(server.requests) == 12 - 5 and server.requests[0][1]["prompt"].count("####") == 8
    conclusion = scores.conclude(lab, result.evaluation, result.cases)
    assert conclusion.lines[0] == (
        "gsm8k scores 0.750 (exact_match,flexible-extract). "
        "Its 95% interval is 0.468 to 0.911, over 12 cases."
    )
    assert b"very-private" not in b"".join(snapshot(lab.run.path).values())

    worse = serve(answer=adds(2))
    typed = shlex.split(result.evaluation["command"].replace(server.url, worse.url))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "prepared"))
    with subprocess.Popen(
        typed, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as by_hand:
        second = accuracy.plan(lab_on(worse, settings, stage="accuracy"))
        accuracy.evaluate(second)
        printed = by_hand.stdout.read()
    assert (
        f"{next(scores.table(second.evaluation, second.cases))['score']:.4f}" == "0.1667" in printed
    )
    row = compare.results(lab.run, second.lab.run)[-1]
    assert (row["first"], row["second"], row["verdict"]) == ("9/12", "2/12", "regression")


def test_lm_evals_cache_ends_when_the_server_is_another_process(serve):
    server = serve()
    server.started = 1.0
    lab = lab_on(server, stage="accuracy")

    def name():
        return harness._cache_name(Lab(lab.run, lab.profile, "accuracy"))

    first = name()
    assert name() == first
    server.started = 2.0
    assert name() != first


@pytest.mark.slow
def test_the_notebook_compares_with_a_colleagues_file(serve, taken, tmp_path):
    theirs, server = taken()[0].lab.run.path / "fingerprint.json", serve(FakeModel)
    server.weights = 0.5
    settings = sets("accuracy.lengths=512", f"accuracy.against={theirs}")
    done = cli("run", "--url", server.url, "--only", "accuracy", *settings)
    assert done.returncode == 1 and "The model has changed in: short prefill" in done.stdout
    assert list(tmp_path.glob("outputs/site/runs/*/accuracy/figure-distances.svg"))


@pytest.mark.slow
def test_a_wrong_task_or_folder_is_refused_before_any_server(sums):
    def task(*settings):
        return Task(profile.load("endpoint", ["accuracy.task=gsm8k", *settings]).accuracy)

    with pytest.raises(BadInput, match="Did you mean 'gsm8k'"):
        task("accuracy.task=gsm8kk")
    with pytest.raises(BadInput, match="holds no file"):
        task(f"accuracy.data_dir={sums.parent}")
    (sums / "train.jsonl").unlink()
    with pytest.raises(BadInput, match="needs a train file"):
        task(f"accuracy.data_dir={sums}")
    assert list(task(f"accuracy.data_dir={sums}", "accuracy.fewshot=0").data) == ["test"]
