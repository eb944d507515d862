"""The one rule, and what a lab adds to it: nothing passes that was not examined."""

import json
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from fake_server import count_words, find_keys
from helpers import cli, cli_json, lab_on, papermill, sets, snapshot
from hypothesis import given
from hypothesis import strategies as st

import dsv4lab
from dsv4lab import verdicts
from dsv4lab.client import latency
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.experiments import launch, needle, stats
from dsv4lab.report import statuses, summary
from dsv4lab.runs import every_run
from dsv4lab.runs.records import Records
from dsv4lab.runs.results import Results
from dsv4lab.server.command import Command
from dsv4lab.verdicts import Check

CHECKS = st.builds(
    Check,
    name=st.just("a check"),
    planned=st.integers(0, 3),
    judged=st.integers(0, 3),
    fault=st.booleans(),
    missing=st.sampled_from(["", "Ask more."]),
    not_applying=st.sampled_from(["", "", "It has none."]),
)
OUTCOMES = ("pass", "wrong", "cut_off", "truncated", "error", "timeout")


@given(st.lists(CHECKS, max_size=5))
def test_passed_means_that_every_check_that_applies_was_judged_and_held(checks):
    applying = [check for check in checks if not check.not_applying]
    whole = all(c.judged >= max(c.planned, 1) and not c.missing for c in applying)
    has_fault = any(check.fault for check in checks)
    verdict = verdicts.decide(checks)
    assert (verdict == "failed") == has_fault
    assert (verdict == "passed") == (bool(applying) and whole and not has_fault)
    assert (verdict == "skipped") == (bool(checks) and not applying and not has_fault)
    assert (verdicts.EXIT_STATUS[verdict] == 0) == (verdict == "passed")
    if verdict == "not judged":
        assert any("Not judged" in line for line in Conclusion([], checks=checks).gaps())


@given(st.lists(st.sampled_from(OUTCOMES), max_size=8), st.sampled_from([0, 0.5, 0.9, 1]))
def test_a_cell_passes_only_if_its_right_answers_alone_meet_the_mark(outcomes, mark):
    check = stats.Cell([{"outcome": outcome} for outcome in outcomes]).check("cell", mark)
    counts = Counter(outcomes)
    meets = counts["pass"] > 0 and counts["pass"] / len(outcomes) >= mark
    answered = not (counts["error"] or counts["timeout"] or counts["truncated"])
    assert (check.verdict == "passed") == (meets and answered)
    assert check.planned == len(outcomes)


def missing_beyond(tokens, every=1):
    """Finds each key up to this length, and beyond it only one in `every`, or none."""
    asked = Counter()

    def answer(prompt):
        if count_words(prompt) < tokens:
            return find_keys(prompt)
        asked["long"] += 1
        return find_keys(prompt) if every > 1 and asked["long"] % every == 0 else "No idea."

    return answer


def opened(server, stage="mine", **more):
    return dsv4lab.open("endpoint", settings={"engine.url": server.url}, stage=stage, **more)


def said(lab):
    return " ".join(line["text"] for line in lab.results.read()["conclusion"]["lines"])


def test_a_run_fails_on_a_length_that_mostly_misses_as_the_command_does(serve):
    server = serve(answer=missing_beyond(4000, every=6))
    done = cli("run", "--url", server.url, "--only", "needle", *sets("needle.repeats=4"))
    assert done.returncode == 1 and "[needle] failed" in done.stdout
    assert "By length: 2K 12/12, 8K 2/12." in done.stdout


def test_many_short_needles_do_not_carry_a_long_one_over_the_mark(serve):
    lab = lab_on(serve(answer=missing_beyond(1000)), "needle={lengths: 512, repeats: 10}")
    needle.measure(lab)
    df = needle.measure(lab.at("needle={lengths: 2K, repeats: 1}"))
    conclusion = needle.conclude(df, 0.9)
    assert "30 of 33" in conclusion.lines[0]
    assert [check.verdict for check in conclusion.checks] == ["passed", "failed"]


@pytest.mark.parametrize("kept", [None, ["outcome", "target_tokens", "depth"]])
def test_trials_that_were_filtered_out_keep_the_stage_from_passing(serve, kept):
    lab = lab_on(serve(answer=missing_beyond(1000)), "needle.lengths=512,2K")
    df = needle.measure(lab)
    right = df[df.outcome == "pass"]
    with pytest.raises(NotJudged, match=r"left out.* 3 of them did not pass"):
        lab.conclude(needle.conclude(right[kept] if kept else right))
    assert lab.run.read()["stages"]["needle"]["status"] == "not judged"


def test_nothing_to_conclude_on_is_not_judged():
    assert launch.conclude([]).verdict == needle.conclude([]).verdict == "not judged"


def test_trials_of_another_run_are_no_evidence(serve):
    theirs = needle.measure(lab_on(serve(), "needle={lengths: 512, seed: 1}"))
    with pytest.raises(NotJudged, match="another run"):
        lab_on(serve()).conclude(needle.conclude(theirs))


def test_a_sentence_does_not_pass_a_shipped_stage(serve):
    lab = opened(serve(), stage="needle")
    with pytest.raises(NotJudged, match="does not judge a shipped stage"):
        lab.conclude("All is well.")


@pytest.mark.parametrize(
    ("status", "verdict", "code"), [(500, "failed", 1), (429, "not judged", 3)]
)
def test_every_count_has_the_requests_that_got_no_answer(serve, status, verdict, code):
    def answer(prompt):
        return find_keys(prompt) if count_words(prompt) < 4000 else {"status": status}

    exit_status, found = cli_json("needle", "--url", serve(answer=answer).url)
    assert (exit_status, found["verdict"], found["ok"]) == (code, verdict, False)
    conclusion = Results(every_run()[0], "needle").read()["conclusion"]
    assert conclusion["badges"] == [{"name": "needles", "status": verdict, "score": "3/6"}]
    assert "Found 3 of 6 keys" in conclusion["lines"][0]["text"]


@pytest.mark.slow
def test_a_batch_and_papermill_follow_a_stage_that_was_not_judged(serve, tmp_path):
    thinking = {"content": "", "reasoning": "Let me see", "finish": "length"}
    server = serve(answer=lambda prompt: dict(thinking))
    done = cli("run", "--url", server.url, "--only", "needle", *sets("needle.lengths=512"))
    assert done.returncode == 3 and "[needle] not judged" in done.stdout
    assert "Raise max_tokens" in done.stdout
    own = {"profile": "endpoint", "settings": f"engine.url={server.url}", "lengths": 512}
    done = papermill("06_needle", tmp_path / "out.ipynb", tmp_path, **own)
    assert done.returncode != 0 and "NotJudged" in done.stderr


def test_a_batch_whose_every_stage_was_skipped_has_not_passed(serve):
    done = cli("run", "--url", serve().url, "--only", "patches,report")
    assert done.returncode == 3 and "nothing was judged" in done.stdout


def test_a_second_asking_that_the_cache_did_not_serve_proves_nothing_of_it(serve):
    server = serve(answer=lambda prompt: server.seen.clear() or find_keys(prompt))
    df = needle.measure(lab_on(server, "needle={lengths: 512, compare_cached: true}"))
    assert needle.conclude(df).verdict == "not judged"
    assert stats.rates(df, by="cache").set_index("cache").asked.to_dict() == {
        "cold": 3,
        "cached": 3,
    }


@pytest.mark.parametrize(
    ("reply", "error", "flaw"),
    [
        ({"status": 500}, Failed, None),
        ({"status": 400}, NotJudged, None),
        ({"content": "<｜begin▁of▁sentence｜>" * 8, "finish": "length"}, Failed, "a special token"),
        ({"content": "", "finish": "length"}, Failed, "empty text"),
        ({"content": " the" * 30, "finish": "length"}, Failed, "a loop"),
        ({"content": "", "reasoning": "Let me see", "finish": "length"}, NotJudged, None),
        ({"content": "Alpha.</think>Alpha."}, Failed, "a special token"),
        ({"content": "Hm.</think>Alpha.", "reasoning": "Well."}, Failed, "a special token"),
        (
            {"content": "", "tool_calls": [{"function": {"arguments": '"<\\uff5cDSML\\uff5c"'}}]},
            Failed,
            "tool markup",
        ),
    ],
)
def test_a_conclusion_in_words_needs_answers_that_are_in_form(serve, reply, error, flaw):
    server = serve(answer=lambda prompt: dict(reply))
    lab = opened(server)
    assert lab.ask("Say alpha.").get("flaw") == flaw
    with pytest.raises(error):
        lab.conclude("Copying holds.")
    lab = opened(server)
    lab.ask("Say alpha.", may_fail=True)
    lab.conclude("It breaks there, as expected.")
    assert statuses.of_run(lab.run) != "failed"


def test_a_conclusion_in_words_on_missed_needles_needs_its_authors_test(serve):
    lab = opened(serve(answer=missing_beyond(4000)))
    needle.measure(lab)
    with pytest.raises(NotJudged, match="Of 6 answers, 3 were wrong"):
        lab.conclude("Recall holds.")
    lab.conclude("Recall ends before 8K.", passed=True)
    with pytest.raises(Failed):
        lab.conclude("Recall holds.", passed=None)


@pytest.mark.parametrize(
    ("question", "answer", "flaw"),
    [
        ("Say alpha ten times.", "alpha " * 10, None),
        ("Write a JSON list of 20 ones.", str([1] * 20), None),
        ("How do I strike text through in HTML?", "Use <s>old</s>.", None),
        ("Say alpha ten times.", " the" * 30, "a loop"),
        ("What is the capital of France?", " the" * 30, "a loop"),
    ],
)
def test_a_reply_that_does_as_it_was_asked_has_no_flaw(serve, question, answer, flaw):
    record = opened(serve(answer=lambda prompt: answer)).ask(question)
    assert (record["answer"], record.get("flaw")) == (answer, flaw)


def test_no_part_of_a_key_is_stored_or_shown(serve, monkeypatch, capsys):
    key = "zq81Lmv7Tt02xxPa93bbQe55"
    monkeypatch.setenv("VLLM_API_KEY", key)
    choice = {"message": {"content": key}, "logprobs": {"tokens": [key[:12], key[12:]]}}
    lab = opened(serve(answer=lambda prompt: {"raw": [json.dumps({"choices": [choice]}).encode()]}))
    assert lab.ask(f"{key} {'x' * 3980}", logprobs=1)["answer"] == "***"
    lab.table("t", f"Of {key}", [{key: 1}])
    lab.conclude("Done.")
    stored = "".join(content.decode() for content in snapshot(lab.run.path).values())
    assert key[12:] not in stored + capsys.readouterr().out


def test_a_refusal_is_asked_again_of_a_server_that_may_have_been_mended(serve):
    server = serve(answer=lambda prompt: {"status": 400})
    assert opened(server).ask("Hi")["outcome"] == "error"
    server.answer = find_keys
    assert opened(server).ask("Hi")["outcome"] == "done"


def test_compare_reads_the_needles_of_a_stage_of_ones_own(serve):
    labs = [opened(serve(answer=answer)) for answer in (find_keys, missing_beyond(0))]
    for lab in labs:
        needle.measure(lab)
        lab.conclude("Measured.", passed=True)
    assert cli("compare", *(lab.run.name for lab in labs)).returncode == 1


def test_needles_with_other_parameters_do_not_replace_a_failure(serve):
    server = serve(answer=missing_beyond(1000))
    server.started = 100.0
    lab = opened(server, "needle", lengths="2K")
    with pytest.raises(Failed):
        lab.conclude(needle.conclude(needle.measure(lab)))
    lab = opened(server, "needle", lengths="512", max_tokens=32)
    with pytest.raises(NotJudged, match="this server failed: needles at 2K"):
        lab.conclude(needle.conclude(needle.measure(lab)))


def test_a_reply_that_arrives_whole_meets_a_tpot_target_only_by_its_whole_time():
    whole = {"outcome": "pass", "completion_tokens": 33, "sent_s": 0, "seconds": 1.92}
    whole |= {"ttft_s": 1.92, "last_token_s": 1.92}
    assert [latency.goodput([whole], {"tpot": ms})["good_share"] for ms in (30, 61)] == [0, 1]


def test_an_answer_about_the_thinking_tags_is_kept_whole(serve):
    answer = "Close the reasoning with </think> and then answer."
    record = opened(serve(answer=lambda prompt: answer)).ask("How do I use </think>?")
    assert (record["answer"], record.get("flaw")) == (answer, None)


def test_a_question_that_the_server_read_only_in_part_is_not_judged(serve):
    lab = opened(serve(count=lambda prompt: 100))
    assert lab.ask("word " * 5000)["outcome"] == "truncated"
    with pytest.raises(NotJudged, match="read 107 of about 5,000"):
        lab.conclude("It reads long prompts.")


@pytest.mark.parametrize("read", [lambda lab: lab.frame(), needle.measure])
def test_misses_from_before_the_lab_was_opened_cannot_be_filtered_out(serve, read):
    server = serve(answer=missing_beyond(1000))
    server.started = 100.0
    needle.measure(opened(server, "needle", lengths="512,2K"))
    lab = opened(server, "needle", lengths="512")
    df = read(lab)
    with pytest.raises(NotJudged, match="left out"):
        lab.conclude(needle.conclude(df[df.outcome == "pass"]))


def test_needles_that_were_tried_on_the_side_are_counted(serve):
    lab = opened(serve(), "needle", lengths="512")
    needle.measure(lab, needle.Wording(judge=lambda answer, key: False))
    lab.conclude(needle.conclude(needle.measure(lab)))
    assert "nothing of 3 requests with other settings or wording, of which 3" in said(lab)


def test_an_answer_in_the_language_that_was_asked_for_has_no_flaw(serve):
    lab = opened(serve(answer=lambda prompt: "こんにちは"))
    assert "flaw" not in lab.ask("Say hello in Japanese.")


def test_a_test_for_each_row_is_no_verdict(serve):
    lab = opened(serve())
    with pytest.raises(BadInput, match="True or False"):
        lab.conclude("It holds.", passed=[False, False])


def test_each_sampled_question_gets_a_sample_that_the_next_run_reuses(serve):
    server = serve(answer=lambda prompt: f"sample {len(server.requests)}")

    def samples():
        lab = opened(server)
        answers = [lab.ask("Name a colour.", temperature=1.0)["answer"] for _ in range(20)]
        assert len(lab.frame()) == 20
        return answers

    first = samples()
    assert len(set(first)) == 20 and samples() == first and len(server.requests) == 20


def test_a_notebook_that_is_run_again_holds_only_what_it_asks_now(serve):
    server = serve(answer=lambda prompt: {"status": 400} if "Old" in prompt else "Yes.")
    lab = opened(server)
    lab.ask("Old words?")
    lab.table("old", "Old", lab.frame())
    lab = opened(server)
    lab.ask("New words?")
    lab.table("new", "New", lab.frame())
    assert [entry["file"] for entry in lab.results.read()["exhibits"]] == ["table-new"]
    lab.conclude("It holds.")
    assert list(lab.frame().prompt) == ["New words?"] and len(lab.frame(earlier=True)) == 2
    assert lab.results.read()["conclusion"]["warnings"] == []
    assert summary.of(lab.run)["failures"] == []


def test_a_cell_that_is_run_again_replaces_what_it_asked_and_showed(serve):
    from IPython.core.interactiveshell import InteractiveShell

    server = serve(answer=lambda prompt: f"reply {len(server.requests)}")
    shell = InteractiveShell.instance()
    cells = [
        (
            "a",
            f"import dsv4lab; lab = dsv4lab.open('endpoint', settings='engine.url={server.url}')",
        ),
        ("b", "lab.ask('Old?'); lab.text('old', 'Old', 'x')"),
        ("c", "lab.ask('Any?', temperature=1)"),
        ("b", "lab.ask('New?'); lab.text('new', 'New', 'x')"),
        ("c", "lab.ask('Any?', temperature=1)"),
        ("b", "breaks_off; lab.ask('Never?')"),
        ("d", "lab.conclude('It holds.')"),
    ]
    try:
        for name, code in cells:
            assert shell.run_cell(code, cell_id=name).success == ("breaks_off" not in code)
        lab = shell.user_ns["lab"]
    finally:
        InteractiveShell.clear_instance()
    assert sorted(lab.frame().prompt) == ["Any?", "New?"] and len(server.requests) == 3
    assert [entry["file"] for entry in lab.results.read()["exhibits"]] == ["text-new"]


def test_a_users_columns_and_names_are_kept(serve):
    lab = opened(serve(), tool_choice="none")
    lab.ask("Hi", name="alice", study="mine")
    assert dsv4lab.frame()[["name", "study"]].to_numpy().tolist() == [["alice", "mine"]]
    assert lab.settings == {"tool_choice": "none"}
    for name in ("ttft<1s", "ttft>1s", "ttft<1s"):
        lab.table(name, name, [{"n": 1}])
    lab.conclude("Both.")
    assert [e["title"]["text"] for e in lab.results.read()["exhibits"]] == ["ttft<1s", "ttft>1s"]


def test_a_field_of_the_request_is_sent_or_refused(serve):
    server = serve()
    lab = opened(server)
    lab.ask("Hi", max_completion_tokens=5, chat_template_kwargs={"style": "terse"})
    body = server.requests[0][1]
    assert (body["max_tokens"], body["chat_template_kwargs"]["style"]) == (5, "terse")
    with pytest.raises(BadInput, match="does not send stream"):
        lab.ask("Hi", stream=True)


def test_a_slip_in_a_name_gets_a_hint_or_a_refusal(serve, capsys):
    lab = opened(serve(), stage="neddle")
    assert "Did you mean 'needle'" in capsys.readouterr().out
    lab.ask("Hi")
    with pytest.warns(UserWarning, match="Did you mean 'neddle'"):
        dsv4lab.frame(stage="nedle")
    with pytest.raises(BadInput, match="of the profile endpoint, and not of mini"):
        dsv4lab.open("mini", run=lab.run.name)


def test_a_question_is_held_by_one_asker_at_a_time(tmp_path):
    records, inside, most = Records(tmp_path / "records.jsonl"), [], []

    def ask():
        for _ in range(20):
            with records.asking("one"):
                inside.append(1)
                time.sleep(0.001)
                most.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 60


def test_a_kill_between_the_renames_of_a_conclusion_loses_nothing(serve, monkeypatch):
    lab, rename = opened(serve()), Path.rename
    lab.table("kept", "Kept", [{"n": 1}])
    lab.conclude("The first.")

    def killed(path, target):
        if path.name == ".new":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", killed)
        lab.conclude("The second.")
    assert said(lab).startswith("The first.") and "Kept" in json.dumps(lab.results.read())
    assert lab.run.read()["stages"]["mine"]["status"] == "interrupted"
    lab.conclude("The third.")
    assert said(lab).startswith("The third.") and not (lab.run.path / ".old").exists()


@pytest.mark.parametrize("name", ["NO_PROXY", "no_proxy"])
def test_the_engine_keeps_the_hosts_that_need_no_proxy(name, monkeypatch):
    for each in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(each, raising=False)
    monkeypatch.setenv(name, "mirror.lan, 10.0.0.2")
    env = Command(["python"], {}).full_env()
    assert env["NO_PROXY"] == env["no_proxy"] == "mirror.lan,10.0.0.2,127.0.0.1,localhost,::1"
