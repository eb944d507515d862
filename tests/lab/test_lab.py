"""The Python API: questions and stages of one's own, frames, and what a lab may replace."""

import json
import re
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import seaborn as sns
from fake_server import find_keys
from helpers import cli, lab_on, snapshot, spawned, wait_for
from hypothesis import given
from hypothesis import strategies as st

import dsv4lab
from dsv4lab import frames
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput, Failed, Stopped
from dsv4lab.experiments import load, needle, stats
from dsv4lab.report import reproduction, site, statuses, summary
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results


def copying(url):
    lab = dsv4lab.open("endpoint", settings={"engine.url": url}, stage="copying")
    for word in ("alpha", "beta"):
        lab.ask(f"Say {word} three times.", max_tokens=8, word=word)
    df = lab.frame()
    lab.table("mine", "My table", df[["word", "seconds"]])
    lab.figure("plot", "My plot", sns.barplot(df, x="word", y="seconds"))
    lab.conclude("Copying {holds}.")
    return lab, df


def titles(lab):
    return [entry["title"]["text"] for entry in Results(lab.run, lab.stage).read()["exhibits"]]


def test_a_question_of_ones_own_is_stored_reused_and_reported(serve):
    server = serve(answer=lambda prompt: prompt.split()[1] * 3)
    (lab, df), (again, _) = copying(server.url), copying(server.url)
    assert list(df.answer) == ["alphaalphaalpha", "betabetabeta"] and (df.seconds > 0).all()
    assert again.run == lab.run and len(server.requests) == 2
    index = site.build()
    folder = index.parent / "runs" / lab.run.name
    for page in ("index.html", "index.zh.html"):
        text = (folder / page).read_text()
        assert all(said in text for said in ("Copying {holds}.", "My table", "copying/figure-plot"))
    assert "Copying {holds}." in index.read_text()
    assert "word,seconds" in (folder / "copying" / "table-mine.csv").read_text()


def test_ask_sends_messages_sampling_tools_and_logprobs_and_each_makes_a_new_question(serve):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    server = serve(answer=lambda _: {"content": "x" * 5000, "tool_calls": [call]})
    lab, tools = lab_on(server, stage="mine"), [{"type": "function", "function": {"name": "f"}}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"temperature": np.float32(0.5), "seed": 1, "top_k": 3, "tools": tools, "logprobs": 2}
    record = lab.ask(messages=messages, **options, size=np.int64(4))
    body = server.requests[0][1]
    assert (body["messages"], body["tools"], body["top_logprobs"]) == (messages, tools, 2)
    assert (body["temperature"], body["top_k"], "size" in body) == (0.5, 3, False)
    assert (record["tool_calls"], len(record["answer"]), record["size"]) == ([call], 5000, 4)
    assert lab.ask(messages, **options, size=4) == record and len(server.requests) == 1
    changes = ({"top_k": 4}, {"logprobs": 3}, {"tools": None}, {"thinking": True}, {"repeat": 1})
    for change in changes:
        lab.ask(messages, **options | change, size=4)
    assert len(server.requests) == len(lab.frame()) == 1 + len(changes)
    assert server.requests[4][1]["chat_template_kwargs"] == {"thinking": True}


def test_a_mistake_is_named_before_anything_is_sent(serve):
    server = serve()
    lab = lab_on(server, stage="mine")
    for mistake, message in (
        (lambda: lab.ask("Hi", answer="x"), "column 'answer'"),
        (lambda: lab.ask(), "a prompt or messages"),
        (lambda: lab.table("t", "T", "text"), "A table is a DataFrame"),
        (lambda: lab.figure("f", "F", [1]), "A figure is"),
        (lambda: lab.conclude(3), "is a sentence"),
        (lambda: dsv4lab.open("mini", stage="../up"), "A stage's name"),
        (lambda: needle.Wording(sentence="No hole."), "must hold {key}"),
        (lambda: stats.rates([{"outcome": "pass"}], by="size"), "no column 'size'"),
    ):
        with pytest.raises(BadInput, match=re.escape(message)):
            mistake()
    assert server.requests == []
    with pytest.warns(UserWarning, match="Is it temperature"):
        lab.ask("Hi", temprature=1)


def test_a_conclusion_in_words_still_tells_of_requests_with_no_answer(serve):
    lab = lab_on(serve(answer=lambda _: {"status": 500}), stage="mine")
    assert lab.ask("Hi")["outcome"] == "error"
    with pytest.raises(Failed, match="It broke"):
        lab.conclude("It broke.", passed=False)
    assert "no answer: 1 of 1" in lab.results.read()["conclusion"]["lines"][1]["text"]
    assert statuses.of_run(lab.run) == "failed"


def test_at_is_a_whole_lab_and_its_settings_become_columns(toy):
    lab = dsv4lab.open(toy, stage="mine", keep_server=False)
    low = lab.at({"model.overrides.index_topk": 8})
    for each, prompt in ((lab, "a"), (low, "a"), (lab, "b")):
        assert each.ask(prompt)["outcome"] == "done"
    column = low.frame()["model.overrides.index_topk"]
    assert column.fillna(0).tolist() == [0, 8, 0] and not lab.run.records.of("failure")
    low.table("both", "Both", low.frame().groupby("prompt").seconds.agg(["min", "max"]))
    low.conclude("Done.")
    (entry,) = lab.results.read()["exhibits"]
    assert list(lab.results.content(entry)["rows"][0]) == ["prompt", "min", "max"]
    assert spawned() == []


def test_many_runs_load_into_one_frame_with_their_settings(serve):
    server = serve()
    for language in ("en", "zh"):
        needle.measure(lab_on(server, f"needle={{lengths: 512, depths: 0, language: {language}}}"))
    df = dsv4lab.frame()
    assert df.groupby("needle.language").size().to_dict() == {"en": 1, "zh": 1}
    assert list(df.run) == [run.name for run in every_run()]
    assert set(df["needle.lengths"]) == {"[512]"}
    assert len(dsv4lab.frame("probe", kind="needle")) == 2 * len(dsv4lab.frame(df.run[0])) == 2
    with pytest.raises(BadInput, match="No run 'none'"):
        dsv4lab.frame("none")


values = st.one_of(st.none(), st.integers(-(2**62), 2**62), st.booleans(), st.text(max_size=5))


@given(st.lists(st.fixed_dictionaries({"a": values, "n": st.none() | st.integers(0, 9)})))
def test_rows_come_back_from_a_frame_as_they_were(rows):
    assert json.dumps(frames.to_rows(frames.to_frame(rows)), sort_keys=True) == json.dumps(
        rows, sort_keys=True
    )


def test_any_frame_is_stored_as_plain_json_and_a_sentence_keeps_its_template(serve):
    lab = lab_on(serve(), stage="mine")
    odd = {"when": [pd.Timestamp("2026-01-02"), pd.NaT], "x": [np.inf, np.nan], 3: [[1], {"a": 2}]}
    lab.table("odd", "Odd", pd.DataFrame(odd, index=["p", "q"]))
    lab.table("said", "Said", frames.to_frame([{"why": say("not tested")}]))
    odd, said = (lab.results.content(e)["rows"] for e in lab.results.read()["exhibits"])
    assert odd == [
        {"index": "p", "when": "2026-01-02 00:00:00", "x": "inf", "3": [1]},
        {"index": "q", "when": None, "x": None, "3": {"a": 2}},
    ]
    assert said[0]["why"]["template"] == "not tested"


def test_a_changed_wording_key_or_judge_never_gets_an_old_answer(serve):
    server = serve(answer=lambda prompt: " ".join(re.findall(r"code is (.+?)\.", prompt)) or "none")
    lab, wanted = lab_on(server, "needle={lengths: 512, depths: 0.5}"), ["blue"]
    base = {"sentence": "The code is {key}.", "question": "Which code?", "key": "blue whale"}

    def asked(**changes):
        before = len(lab.run.records.of("needle"))
        (trial,) = frames.to_rows(needle.measure(lab, needle.Wording(**base | changes)))
        return trial["outcome"], len(lab.run.records.of("needle")) - before

    def judge(answer, key):
        return wanted[0] in answer

    assert (asked(), asked()) == (("pass", 1), ("pass", 0))
    assert server.requests[-1][1]["messages"][0]["content"].endswith("\n\nWhich code?")
    assert asked(key="芝麻开门") == asked(question="And the code?") == ("pass", 1)
    assert asked(sentence="The word is {key}.") == ("wrong", 1)
    assert asked(judge=lambda answer, key: answer == key.upper()) == ("wrong", 1)
    assert (asked(judge=judge), asked(judge=judge)) == (("pass", 1), ("pass", 0))
    wanted[0] = "red"
    assert asked(judge=judge) == ("wrong", 1)
    assert "wording" not in needle.measure(lab)


def test_a_setting_that_needs_a_restart_is_refused_on_someone_elses_server(serve):
    lab = lab_on(server := serve(), stage="mine")
    for settings in ("model.overrides.index_topk=1", "engine.flags.dtype=bfloat16"):
        with pytest.raises(BadInput, match="needs a restart"):
            lab.at(settings).ask("Hello.")
    assert server.requests == [] and lab.at("requests.timeout_s=9").ask("Hello.")["answer"]


def test_needles_of_ones_own_are_no_gate_and_their_frame_says_what_was_asked(serve):
    lab = dsv4lab.open("endpoint", settings={"engine.url": serve().url}, stage="door")
    lab = lab.at(["needle={lengths: 512, depths: 0}", "requests.thinking=true"])
    df = needle.measure(lab, needle.Wording(sentence="Use {key}.", key="A_1234_B"))
    assert set(zip(df.sentence, df["requests.thinking"], strict=True)) == {("Use A_1234_B.", True)}
    lab.conclude(needle.conclude(df))
    card = summary.of(lab.run)
    assert card["badges"] == [] and card["lead"] == "door"
    with pytest.raises(BadInput, match="Did you mean 'settings'"):
        dsv4lab.open("endpoint", stage="door", setings={"needle.seed": 1})


def test_counts_and_pivots_keep_names_that_can_be_read():
    df = pd.DataFrame({"word": ["a", "a"], "repeat": [0, 1], "seconds": [2.0, 3.0]})
    for counts in (df.groupby("word").word.count(), df.groupby("word").size()):
        assert frames.to_rows(counts) == [{"word": "a", "value": 2}]
    pivot = df.pivot_table(index="word", columns="repeat", values="seconds")
    assert frames.to_rows(pivot) == [{"word": "a", "repeat 0": 2.0, "repeat 1": 3.0}]


def test_a_judge_that_raises_loses_no_answer(serve):
    lab = lab_on(serve(), "needle={lengths: 512, depths: 0}")
    with pytest.raises(ZeroDivisionError):
        needle.measure(lab, needle.Wording(judge=lambda answer, key: 1 / 0))
    (record,) = frames.to_rows(lab.frame())
    assert record["answer"] == record["key"]


def needles(url, **parameters):
    lab = dsv4lab.open("endpoint", settings={"engine.url": url}, stage="needle", **parameters)
    df = needle.measure(lab)
    lab.table("rates", f"Rates of {len(df)}", stats.rates(df, by="target_tokens"))
    return lab, needle.conclude(df)


def test_opening_erases_nothing_and_only_a_conclusion_replaces(serve):
    server = serve()
    server.started, url = 100.0, server.url
    lab, conclusion = needles(url, lengths="1K", depths=0)
    lab.conclude(conclusion)
    before = snapshot(lab.run.path / "stages" / "needle"), lab.run.read()["stages"]
    scratch = dsv4lab.open("endpoint", settings={"engine.url": url})
    scratch.table("rates", "Scratch", [scratch.ask("Hi")])
    second, conclusion = needles(url, lengths="2K", depths=0)
    assert (snapshot(lab.run.path / "stages" / "needle"), lab.run.read()["stages"]) == before
    second.conclude(conclusion)
    assert titles(second) == ["Rates of 2"] and "2 of 2 keys at 1K, 2K" in conclusion.lines[0]
    assert "'needle.lengths=[1024, 2048]'" in reproduction.command(lab.run)
    second.text("note", "Added later", "text")
    assert titles(second) == ["Rates of 2", "Added later"]


def test_a_failure_keeps_the_earlier_results_and_the_report_says_that_they_are_earlier(serve):
    lab, conclusion = needles(serve().url, lengths="1K", depths=0)
    lab.conclude(conclusion)
    Results(lab.run, "needle").fail(Failed("The server has exited."))
    index = site.build()
    page = (index.parent / "runs" / lab.run.name / "index.html").read_text()
    assert re.search("The server has exited.*an earlier attempt.*Found 1 of 1", page, re.S)
    assert "needles 1/1" not in index.read_text()


@pytest.mark.needs("tool_calls")
def test_earlier_levels_and_calls_of_the_same_kind_stay_in_the_results(serve):

    from dsv4lab.experiments import tool_calls

    lab = lab_on(serve(), "load={streams: 1, output_tokens: 1}", "tool_calls.suites=two_turn")
    load.measure(lab)
    assert list(load.measure(lab.at("load.streams=2")).max_concurrency) == [1, 2]
    assert list(load.measure(lab.at("load={streams: 3, prompt_words: 9}")).max_concurrency) == [3]
    count = len(tool_calls.measure(lab))
    assert len(tool_calls.measure(lab.at("tool_calls.suites=[]"))) == count > 0
    assert len(tool_calls.measure(lab.at("tool_calls={suites: [], max_tokens: 9}"))) == 0


@pytest.mark.needs("sweep")
def test_a_second_sweep_shows_the_first_ones_values_and_lengths_too(lab_for):

    from dsv4lab.experiments import sweep

    lab = lab_for("topk_sweep={values: 64, lengths: 512, depths: 0}", stage="topk_sweep")
    sweep.measure(lab)
    (series,) = sweep.measure(lab.at("topk_sweep={values: 256, lengths: 2K}"))
    assert (series.values, series.frontier()) == (["64", "256", "512"], {512: "64", 2048: "256"})


def test_the_latest_run_with_these_settings_is_continued(toy):
    first = dsv4lab.open(toy, stage="needle").run
    assert dsv4lab.open(toy, stage="needle", settings="needle.language=zh").run != first
    assert dsv4lab.open(toy, stage="launch").run == first
    assert dsv4lab.open(toy, settings="requests.timeout_s=9").run == first


def test_a_moved_workspace_goes_on_with_its_new_model_dir(toy, tmp_path):
    lab = dsv4lab.open(toy, stage="needle")
    needle.measure(lab)
    lab.release()
    copy = f"model.dir={shutil.copytree(tmp_path / 'weights', tmp_path / 'moved')}"
    shutil.rmtree(tmp_path / "weights")
    stored = len(lab.run.records.of())
    assert cli("run", "--resume", lab.run.name, "--only", "needle", "--set", copy).returncode == 0
    third = (tmp_path / "moved").rename(tmp_path / "third")
    moved = dsv4lab.open(toy, stage="needle", settings={"model.dir": third})
    assert len(needle.measure(moved)) == 4
    assert (moved.run, len(moved.run.records.of())) == (lab.run, stored)
    other = shutil.copytree(third, tmp_path / "other")
    assert dsv4lab.open(toy, settings={"model.dir": other}).run != lab.run


def test_two_labs_on_one_run_ask_each_trial_once(serve):
    slow = threading.Event()
    server = serve(answer=lambda prompt: slow.wait(0.05) or find_keys(prompt))
    lab = lab_on(server, "needle={lengths: 512, repeats: 3}")
    twin = dsv4lab.open(run=lab.run.path, stage="needle")
    threads = [threading.Thread(target=needle.measure, args=(each,)) for each in (lab, twin)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(lab.run.records.of("needle")) == 9 and not list(lab.run.path.glob(".asking*"))


@pytest.mark.needs("sweep")
@pytest.mark.slow
def test_a_stop_during_a_sweep_is_no_failure_and_the_sweep_goes_on_afterwards(lab_for):

    from dsv4lab.experiments import sweep

    grid = "topk_sweep={values: 512, lengths: 512, depths: 0, repeats: 8}"
    lab = lab_for(grid, "engine.env.FAKE_DELAY_S=1", stage="topk_sweep")
    stop = threading.Thread(
        target=lambda: wait_for(lambda: lab.run.records.of("needle")) and cli("server", "down")
    )
    stop.start()
    with pytest.raises(Stopped):
        sweep.measure(lab)
    stop.join()
    assert lab.run.records.of("failure") == [] and "unplanned" not in lab.run.read()
    assert sweep.measure(lab)[0].frontier() == {512: "512"}


@pytest.mark.needs()
def test_the_profile_is_chosen_once(toy):
    assert [dsv4lab.open(stage=s).profile.name for s in ("launch", "09")] == ["cpu", "mini"]
    assert cli("use", toy).returncode == 0 and dsv4lab.use() == str(toy)
    assert {dsv4lab.open(stage=s).profile.name for s in ("launch", "download", None)} == {"toy"}
    assert "Did you mean 'mini'" in cli("use", "mnii").stderr
