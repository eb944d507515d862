"""Servers that answer with HTTP 200 and are wrong, as each stage and `compare` see them."""

import itertools
import json
import time
from email.utils import formatdate

import pytest
from fake_model import FakeModel
from fake_server import count_words, find_keys, use_a_tool
from helpers import cli, cli_json, lab_on
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab.client import endpoint, form, stream, transport
from dsv4lab.experiments import launch, load, needle, prefill
from dsv4lab.frames import to_rows
from dsv4lab.lab import Lab
from dsv4lab.report import compare

LOOP = {"content": "the " * 64, "finish": "length"}
NO_MARK = "tool_calls.pass_mark=0"
GRID = "needle={lengths: [512, 2K], depths: [0, 0.5, 1]}"


def when_long(said):
    """Right at 512 tokens. At 2K it says this, or what this function makes of the prompt."""

    def answer(prompt):
        if count_words(prompt) < 1500:
            return find_keys(prompt)
        return said(prompt) if callable(said) else dict(said)

    return answer


def needles(server, *settings):
    lab = lab_on(server, GRID, *settings)
    trials = to_rows(needle.measure(lab))
    conclusion = needle.conclude(trials, lab.profile.needle.pass_mark)
    lab.results.conclude(conclusion)
    return lab, [trial["outcome"] for trial in trials], conclusion


@pytest.mark.parametrize(
    "said",
    [
        LOOP,
        lambda prompt: {
            "content": find_keys(prompt) + "<｜end▁of▁sentence｜>" * 9,
            "finish": "length",
        },
        lambda prompt: {"content": prompt[:300], "finish": "length"},
        {"content": "", "finish": "length"},
        lambda prompt: {"content": find_keys(prompt) + "</think>" * 9, "finish": "length"},
    ],
)
def test_a_garbled_needle_is_wrong_and_fails_at_any_pass_mark(serve, said):
    _, outcomes, conclusion = needles(serve(answer=when_long(said)), "needle.max_tokens=4")
    assert outcomes == ["pass"] * 3 + ["wrong"] * 3 and conclusion.verdict == "failed"
    assert conclusion.lines[-1].startswith("Garbled replies: 3.")


def test_thinking_that_is_cut_off_is_no_miss_and_is_not_judged(serve):
    server = serve(answer=when_long({"content": "", "reasoning": "Let me see", "finish": "length"}))
    _, outcomes, conclusion = needles(server)
    assert outcomes[3:] == ["cut_off"] * 3 and conclusion.verdict == "not judged"


def test_answers_that_run_on_with_no_key_cannot_meet_a_pass_mark(serve):
    circles = {"content": "I have to look for the key in the notes. " * 5, "finish": "length"}
    assert needles(serve(answer=when_long(circles)))[1][3:] == ["wrong"] * 3
    turns = itertools.cycle([None, {"content": "Well, the notes say", "finish": "length"}])
    server = serve(answer=lambda prompt: dict(next(turns) or {"content": find_keys(prompt)}))
    assert needles(server, "needle.pass_mark=100%")[2].verdict != "passed"


def test_a_weak_completion_may_run_on_with_the_notes(serve):
    def runs_on(prompt):
        return {"content": prompt[prompt.index(find_keys(prompt)) :][:250], "finish": "length"}

    conclusion = needles(serve(answer=runs_on), "needle={style: completion, depths: 0}")[2]
    assert conclusion.verdict == "passed"


@pytest.mark.parametrize("again", ["", "I do not know."])
def test_answers_that_the_cache_loses_fail(serve, again):
    server = serve(answer=lambda prompt: again if prompt in server.seen else find_keys(prompt))
    conclusion = needles(server, "needle.compare_cached=true")[2]
    assert conclusion.verdict == "failed" and "0 were found from the cache" in " ".join(
        conclusion.lines
    )


def test_no_key_at_all_fails_and_so_does_none_at_one_length(serve):
    for answer in (lambda prompt: "No idea.", when_long({"content": "No idea."})):
        assert needles(serve(answer=answer))[2].verdict == "failed"


def test_a_truncated_prompt_is_neither_judged_nor_timed(serve):
    server = serve(FakeModel, lambda asked: setattr(asked, "tokens", min(asked.tokens, 1024)))
    _, outcomes, conclusion = needles(server)
    assert outcomes == ["pass"] * 3 + ["truncated"] * 3 and conclusion.verdict == "not judged"
    assert "Found 3 of 6" in conclusion.lines[0] and "read 1,024 of" in conclusion.warnings[0]
    timings = prefill.by_state(lab_on(server, "load.prefill_tokens=2K"))
    assert "ttft_s" not in timings and prefill.conclude(timings, [], []).verdict == "not judged"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("said", "failure", "text"),
    [
        ({"content": "", "finish": "content_filter"}, "error", ""),
        ({"content": "It", "finish": "insufficient_system_resource"}, "error", "It"),
        ({"content": None, "finish": "out_of_coffee"}, "error", ""),
        ({"content": "It", "finish": "end_turn"}, None, "It"),
        ({"content": [{"type": "text", "text": "It is\n"}, {"text": "A_1"}]}, None, "It is\nA_1"),
        ({"content": [{"type": "thinking", "thinking": "A_1?"}, "No"]}, None, "No"),
    ],
)
def test_how_a_reply_ends_and_content_in_parts(serve, streamed, said, failure, text):
    server = endpoint.connect(serve(answer=lambda prompt: dict(said)).url)
    reply = stream.ask(server, ["Hi"], "chat", max_tokens=8)[0] if streamed else server.ask("Hi", 8)
    assert (reply.failure, reply.text) == (failure, text)


def busy(status, times, after="0.05"):
    refusals = itertools.repeat({"status": status, "headers": {"Retry-After": after}}, times)
    return lambda prompt: next(refusals, None) or find_keys(prompt)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again(serve, status):
    trial = needle.Trial(512, 0)
    assert needle.ask(lab_on(serve(answer=busy(status, 3))), trial)["outcome"] == "pass"
    level = load.level(lab_on(serve(answer=busy(status, 1, "0.3"))), 1, requests=1)
    assert (level["failed"], level["asked_again"]) == (0, 1) and level["median_ttft_ms"] >= 300


@pytest.mark.parametrize(
    ("status", "times", "after"), [(429, 6, "0"), (429, 1, "9999"), (401, 1, "")]
)
def test_a_refusal_that_may_pass_is_asked_again_on_a_resume(serve, status, times, after):
    lab, trial = lab_on(serve(answer=busy(status, times, after))), needle.Trial(512, 0)
    assert needle.ask(lab, trial)["http_status"] == status
    assert needle.ask(Lab(lab.run, lab.profile, "needle"), trial)["outcome"] == "pass"


@given(st.text() | st.floats().map(str), st.lists(st.floats(0, 20), max_size=6))
def test_no_retry_after_makes_the_wait_unbounded(header, earlier):
    pause = transport.pause_s(429, header, earlier, 3600)
    assert pause is None or (0 <= pause <= 120 - sum(earlier) + 1e-9 and len(earlier) < 5)


def test_retry_after_may_be_a_date():
    assert 55 < transport.pause_s(503, formatdate(time.time() + 60, usegmt=True), [], 3600) <= 60


def test_it_says_which_of_several_models_it_asks(serve):
    server = serve()
    server.others = ["second"]
    done = cli("bench", "--url", server.url, "--streams", 1, "--json")
    assert "Asking fake, the first model that the server lists. For second," in done.stderr
    assert json.loads(done.stdout)["model"] == "fake"


@pytest.mark.parametrize("tail", [" 巴", "<|im_end|>", "</tool_call>", " Paris" * 9])
def test_a_gate_fails_on_a_flaw_after_the_right_answer(serve, tail):
    rows = to_rows(launch.gates(lab_on(serve(answer=lambda prompt: f"It is Paris.{tail}"))))
    assert any(row["status"] == "failed" and "wrong, with " in row["detail"] for row in rows)
    assert launch.conclude(rows).verdict == "failed"


def calls(server, *settings):
    from dsv4lab.experiments import tool_calls

    lab = lab_on(server, "tool_calls.suites=two_turn", *settings, stage="tool_calls")
    records = to_rows(tool_calls.measure(lab))
    return lab, records, tool_calls.conclude(records, lab.profile)


@pytest.mark.needs("tool_calls")
def test_tool_calls_fail_on_a_garbled_reply_and_with_none_right(serve):
    assert (
        calls(serve(answer=lambda prompt: use_a_tool(prompt) or "Sorry."), NO_MARK)[2].verdict
        == "passed"
    )
    assert calls(serve())[2].verdict == "failed"
    _, records, conclusion = calls(serve(answer=lambda prompt: use_a_tool(prompt) or dict(LOOP)))
    assert [r["outcome"] for r in records[:2]] == [
        "pass",
        "garbled",
    ] and conclusion.verdict == "failed"


@pytest.mark.parametrize(
    ("stand_in", "spelt_out", "right", "flaw", "passed"),
    [
        (True, True, True, form.ECHO, True),
        (True, True, True, form.LOOP, True),
        (True, True, True, form.BROKEN, False),
        (True, True, False, form.LOOP, False),
        (True, False, True, form.LOOP, False),
        (False, True, True, form.ECHO, False),
    ],
)
@pytest.mark.needs("tool_calls")
def test_only_a_stand_in_may_copy_the_tools_that_are_spelt_out(
    serve, stand_in, spelt_out, right, flaw, passed
):
    from dsv4lab.experiments import tool_calls

    server = serve(answer=lambda prompt: use_a_tool(prompt) or "Sorry.")
    records = calls(server)[1]
    for record in records[1:] if right else records:
        record.update(outcome="garbled", flaw=flaw)
    settings = f"model.stand_in={stand_in}", f"tool_calls.tools_in_prompt={spelt_out}"
    conclusion = tool_calls.conclude(records, lab_on(server, *settings).profile)
    assert (conclusion.verdict == "passed") == passed
    assert any(flaw in line for line in (conclusion.warnings if passed else conclusion.lines))


def levels(server, *settings):
    lab = lab_on(server, "load={streams: [1, 2, 8], output_tokens: 40}", *settings, stage="load")
    measured = to_rows(load.measure(lab))
    for level in measured:
        level["output_throughput"] = 100.0 * level["max_concurrency"]
    return lab, measured, load.conclude(measured)


@pytest.mark.parametrize(
    ("symptom", "forced", "column"),
    [
        (lambda asked: asked.fill(" the"), False, "bad_share"),
        (lambda asked: asked.said.insert(9, "<｜DSML｜"), True, "bad_share"),
        (lambda asked: asked.fill(" the"), True, "bad_share"),
        (lambda asked: [asked.said.insert(3, "."), asked.fill(" the", 4)], True, "doubtful_share"),
    ],
)
def test_a_fast_level_that_is_wrong_fails_and_is_not_the_best(serve, symptom, forced, column):
    server = serve(FakeModel, lambda asked: asked.streams > 4 and symptom(asked))
    _, measured, conclusion = levels(server, f"load.ignore_eos={forced}")
    assert [share > 0.4 for share in load.table(measured)[column]] == [False, False, True]
    assert conclusion.verdict == "failed"
    assert conclusion.lines[-2].endswith("200.0 tok/s, at streams = 2.")
    assert load.curves(measured).axes[0].get_legend().texts[0].get_text() == "garbled replies"


def loops(asked):
    asked.fill(" the")


def leaks_after_a_sentence(asked):
    asked.said = [" It", " was", " a", " fine", " day", "."]
    asked.fill("<｜end▁of▁sentence｜>", 6)


def loops_after_a_title(asked):
    asked.said = ["A", " Day", " in", " Town"]
    asked.fill(" the", 4)


@pytest.mark.parametrize(
    ("fault", "forced", "verdict"),
    [
        (loops, False, "failed"),
        (loops, True, "failed"),
        (lambda asked: asked.fill("!"), True, "failed"),
        (leaks_after_a_sentence, False, "failed"),
        (leaks_after_a_sentence, True, "not judged"),
        (loops_after_a_title, True, "not judged"),
    ],
)
@pytest.mark.parametrize("weak", [False, True])
def test_a_server_that_is_always_garbled_has_no_best_level(serve, fault, forced, verdict, weak):
    settings = f"load.ignore_eos={forced}", f"model.stand_in={weak}"
    conclusion = levels(serve(FakeModel, fault), *settings)[2]
    assert conclusion.verdict == verdict
    assert not any("highest" in line or "fastest" in line for line in conclusion.lines)


@pytest.mark.parametrize("fault", [loops, leaks_after_a_sentence])
def test_a_garbled_server_fails_each_part_of_the_stage_by_itself(serve, fault):
    server = serve(FakeModel, fault)
    plan = "load={prefill_tokens: 512, isolation_tokens: 512, prefill_repeats: 1}"
    lab = lab_on(server, plan, stage="load")
    assert prefill.conclude(prefill.by_state(lab), [], []).verdict == "failed"
    assert prefill.conclude([], [], prefill.isolation(lab)).verdict == "failed"
    search = ("--search", "--goodput", "ttft:60000", "--rate", 50, "--duration", 0.2)
    for shape in ((), search):
        status, answer = cli_json("bench", "--url", server.url, "--output-tokens", 40, *shape)
        assert (status, answer["verdict"], answer.get("highest_rate")) == (1, "failed", None)


def test_a_strong_model_may_not_repeat_a_sentence_to_the_limit(serve):
    said = {"content": "The town lay quiet under the winter sun. " * 5, "finish": "length"}
    for weak, verdict in ((False, "failed"), (True, "passed")):
        server = serve(answer=lambda _: dict(said))
        lab = lab_on(server, f"model.stand_in={weak}", "load.temperature=0")
        assert load.conclude([load.level(lab, 1)]).verdict == verdict


@pytest.mark.parametrize(
    ("weak", "garbled", "requests", "verdict"),
    [
        (True, 1, 16, "passed"),
        (True, 3, 16, "failed"),
        (True, 1, 1, "not judged"),
        (False, 1, 100, "passed"),
        (False, 1, 16, "not judged"),
        (False, 2, 16, "failed"),
    ],
)
def test_a_garbled_sample_passes_only_if_it_is_rare(serve, weak, garbled, requests, verdict):
    turns = itertools.count()
    server = serve(answer=lambda _: "It was \ufffd fine." if next(turns) < garbled else "Fine.")
    level = load.level(lab_on(server, f"model.stand_in={weak}"), 1, requests=requests)
    conclusion = load.conclude([level | {"client_cpu_share": 0, "client_lag_ms": 0}])
    assert conclusion.verdict == verdict
    assert f"{garbled} of {requests} replies are garbled" in conclusion.lines[-1]


def regressions(first, second):
    return [
        row["what"]
        for row in compare.results(first.run, second.run)
        if row["verdict"] == "regression"
    ]


@pytest.mark.parametrize(
    ("said", "row"),
    [
        (LOOP, "needle at 2K"),
        ({"content": "Hm", "finish": "length"}, "needle at 2K, with no verdict"),
    ],
)
def test_compare_judges_each_length(serve, said, row):
    labs = [needles(serve(answer=a), "needle.repeats=4")[0] for a in (find_keys, when_long(said))]
    found = regressions(*labs)
    assert row in found and "needle at 512" not in found


def test_compare_judges_each_condition(serve):
    lossy = serve(answer=lambda prompt: "No idea." if prompt in lossy.seen else find_keys(prompt))
    labs = [needles(server, "needle.compare_cached=true")[0] for server in (serve(), lossy)]
    assert [name for name in regressions(*labs) if "cached" not in name] == ["stage needle"]
    assert "needle, cached" in regressions(*labs)
    crowded = serve(FakeModel, lambda asked: asked.streams > 4 and loops(asked))
    labs = [levels(server)[0] for server in (serve(FakeModel, lambda asked: None), crowded)]
    assert "load, sound replies at 8 streams" in regressions(*labs)


def failing(count):
    turns = itertools.count()
    return lambda prompt: {"status": 500} if next(turns) < count else find_keys(prompt)


def test_compare_counts_unanswered_requests_as_a_rate(serve):
    few, some, many = (needles(serve(answer=failing(n)), "needle.repeats=4")[0] for n in (1, 2, 23))
    assert "needle, requests with no answer" in regressions(few, many)
    assert regressions(few, some) == regressions(many, few) == []
    labs = [lab_on(serve(answer=failing(n)), stage="load") for n in (1, 15)]
    for lab in labs:
        lab.results.conclude(load.conclude([load.level(lab, 1, requests=16)]))
    assert "load, requests with no answer" in regressions(*labs)
