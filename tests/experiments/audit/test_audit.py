"""The audit, against servers that go wrong as those of public reports did."""

import itertools
import json
import os
from dataclasses import asdict
from random import Random

import pytest
from fake_model import KEY, FakeModel
from helpers import cli, cli_json, lab_on
from hypothesis import given
from hypothesis import strategies as st
from servers import (
    FAULTY,
    HEALTHY,
    at_times,
    empty,
    end_token,
    ends_in_reasoning,
    impossible_token,
    loop,
    no_text,
    numbers,
    stray,
    when,
    wrong_digit,
)

from dsv4lab.base import files
from dsv4lab.client.logprobs import Step
from dsv4lab.experiments import audit
from dsv4lab.experiments.audit import asking, continuation, judging, replay, streams
from dsv4lab.experiments.audit.chats import Chat
from dsv4lab.experiments.audit.examining import CHECKS, LATER_CHECKS
from dsv4lab.experiments.audit.findings import Fault, Scorecard
from dsv4lab.experiments.audit.lengths import Lengths
from dsv4lab.experiments.audit.probes import Probe
from dsv4lab.experiments.audit.state import Audit
from dsv4lab.lab import Lab
from dsv4lab.report import compare

# How many seeds each healthy server is audited with. `DSV4LAB_TEST_SEEDS=100` is the full proof.
SEEDS = int(os.environ.get("DSV4LAB_TEST_SEEDS", 1))
FEW = "audit={lengths: 1K, streams: 4, samples: 8, output_tokens: 600}"
TINY = "audit={lengths: 512, streams: 2, samples: 2, output_tokens: 64}"
SMALL = "audit={lengths: [1K, 3000], streams: 8, samples: 16, output_tokens: 900}"


@pytest.fixture
def model(serve):
    """A server that neither thinks nor waits for company, unless a test asks for that."""
    quick = {"thinks": "never", "patience_s": 0}
    return lambda *fault, **options: serve(FakeModel, *fault, **quick | options)


def pinned(lab, seed):
    with lab.run.editing() as info:
        info["seed"] = seed
    return lab


def examined(server, *settings, seed=0):
    return audit.examine(pinned(lab_on(server, SMALL, *settings, stage="audit"), seed))


def audited(server, *settings, seed=0):
    result = examined(server, *settings, seed=seed)
    return result.lab, audit.conclude(result)


def assert_all_was_judged(conclusion, may_lack=()):
    """Each check passed on answers of its own, but for those that this server may not offer."""
    assert conclusion.verdict == "passed", (conclusion.lines, conclusion.gaps())
    assert conclusion.facts["not_judged"] == []
    assert with_status(conclusion, "passed") >= set(CHECKS) - set(may_lack)
    for check in conclusion.checks:
        if check.name in CHECKS and check.verdict == "passed":
            assert check.judged == check.planned and check.answers, check.name


def waits_only_during(check, server, monkeypatch):
    """Let a server wait for other requests only in the one check that needs them to meet."""
    patience_s = server.patience_s
    make = LATER_CHECKS[check]

    def with_patience(state):
        server.patience_s = patience_s
        make(state)
        server.patience_s = 0

    server.patience_s = 0
    monkeypatch.setitem(LATER_CHECKS, check, with_patience)


def with_status(conclusion, status):
    return {each["check"] for each in conclusion.facts["checks"] if each["status"] == status}


def only_finding(conclusion):
    (finding,) = conclusion.facts["findings"]
    assert conclusion.verdict == "failed"
    return finding


def replayed(server, stored):
    return replay.run(lab_on(server, stage="audit"), stored).verdict


CODES = {
    "short": {Fault.ALWAYS, Fault.NOT_STREAMED},
    "length": {Fault.PAST_A_LENGTH},
    "token_count": {Fault.REMAINDER, Fault.BOUNDARY},
    "cache": {Fault.CACHE_HIT},
    "streams": {Fault.CONCURRENT, Fault.STREAMED},
    "sampling": {Fault.SAMPLING},
    "long_answer": {Fault.LONG_ANSWER},
    "thinking": {Fault.THINKING},
    "conversations": {Fault.CHAT_SHAPE},
    "structured": {Fault.CHAT_SHAPE},
    "tools": {Fault.CHAT_SHAPE},
    "decode": {Fault.DECODING},
    "cache_use": {Fault.USED_CACHE},
}
NEED_NO_LONG_PROMPT = ("short", "thinking", "conversations", "structured", "tools")
QUICK = ("one token", "length, echo", "remainder, long", "streams, markup", "doubled JSON")
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAULTY]


@pytest.mark.parametrize("seed", range(max(SEEDS // 20, 1)))
@pytest.mark.parametrize("name", EVERY)
def test_each_fault_fails_with_its_condition_and_a_request_that_shows_it(
    serve, model, monkeypatch, name, seed
):
    faulty = FAULTY[name]
    server = serve(faulty.make, seed, tokenize=Random(f"{name} {seed}").random() < 0.5)
    needs_company = "streams" in name or "busy" in name
    if needs_company:
        waits_only_during(faulty.check, server, monkeypatch)
    else:
        server.patience_s = 0
    if faulty.check not in ("thinking", "structured") and SEEDS == 1:
        server.thinks = "never"  # which spares 80 requests
    more = ["audit.samples=240"] if faulty.check == "sampling" else []
    if faulty.check in NEED_NO_LONG_PROMPT:
        more = [FEW, *more]
    result = examined(server, *more, seed=seed)
    finding = only_finding(audit.conclude(result))
    assert faulty.check is None or result.findings[0].code in CODES[faulty.check]
    assert faulty.check in (None, finding["check"]) and server.faults_shown, finding
    assert faulty.is_named(seed)(finding["message"]), finding
    stored = replay.load(result.lab.run.path / finding["request"])
    if faulty.check:  # a restarted server, whose cache is empty, must show it too
        restarted = serve(faulty.make, seed)
        if not needs_company:
            restarted.patience_s = 0
        assert replayed(restarted, stored) == "failed"
    assert replayed(model(), stored.model_copy(update={"tries": 1})) == "passed"


@pytest.mark.parametrize(
    "name", ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in list(HEALTHY)[1:])]
)
def test_a_healthy_server_passes_every_check_that_it_offers(serve, name):
    for seed in range(SEEDS):
        server = serve(HEALTHY[name].make, seed)
        conclusion = audited(server, FEW, seed=seed)[1]
        assert_all_was_judged(conclusion, may_lack=HEALTHY[name].lacks)
        offered = set(CHECKS) - set(HEALTHY[name].lacks)
        assert with_status(conclusion, "passed") - {"drafts"} == offered, seed
        assert ("drafts" in with_status(conclusion, "passed")) == (name == "speculates")
        assert conclusion.lines[2].startswith("Not tried: prompts over 1,025 tokens")
        server.shutdown()


def imperfect(model, seed):
    """A sound server with its own habits, and a model that now and then misses or errs."""
    rng = Random(seed)
    miss_rate = rng.choice((0, 0.02))
    garbled_rate = rng.choice((0, 0.003))

    def weakness(asked):
        if asked.rng.random() < miss_rate:
            wrong_digit(asked)
        if asked.sampled and "top_k" not in asked.body and asked.rng.random() < garbled_rate:
            stray(asked)
        if asked.body.get("ignore_eos") and server.ends_after:
            asked.fill(" again", asked.rng.randrange(server.ends_after, 5000))

    habits = {"tokenize": rng.random() < 0.5, "logprobs": rng.random() < 0.8}
    habits |= {"limit": rng.choice((None, 1024, 8192)), "ends_after": rng.choice((None, 60, 300))}
    server = model(weakness, seed, thinks="if asked", **habits)
    server.noise = rng.choice((0, 0.05))
    server.echoes, server.reports_cache = rng.random() < 0.5, rng.random() < 0.5
    server.accepts = rng.choice((None, 0.3, 0.76))
    return server


@pytest.mark.slow
def test_a_model_that_misses_and_errs_now_and_then_passes(model):
    for seed in range(max(SEEDS, 5)):
        server = imperfect(model, seed)
        offers = {"decode": server.logprobs, "cache": server.reports_cache}
        may_lack = [check for check, is_offered in offers.items() if not is_offered]
        assert_all_was_judged(audited(server, FEW, seed=seed)[1], may_lack)


@pytest.mark.parametrize(("one_in", "status"), [(7, "failed"), (14, "not judged"), (30, "passed")])
def test_misses_alone_and_together_pass_only_if_they_are_few(model, one_in, status):
    server = model()
    lab = pinned(lab_on(server, FEW, stage="audit"), 0)
    state = Audit.begin(lab)
    Lengths(state).run()
    needles = {True: itertools.count(), False: itertools.count()}
    server.fault = when(lambda asked: next(needles[asked.streamed]) % one_in == 0, wrong_digit)
    streams.check(state)
    assert state.card.status("streams") == status


def test_every_count_is_exact_and_every_stream_has_its_own_key(model):
    lab, conclusion = audited(server := model(limit=3000))
    assert conclusion.verdict == "passed" and conclusion.warnings == []
    records = lab.run.records.of("audit")
    counts = {r["prompt_tokens"] for r in records if r["check"] in ("short", "length")}
    assert {254, 255, 256, 257, 383, 384, 385, 1023, 1024, 1025, 2815, 2816, 2817, 2934} <= counts
    keys = [(r["batch"], r["key"]) for r in records if r["check"] == "streams"]
    assert len(set(keys)) == len(keys) == 16
    before = len(server.requests)
    assert audit.conclude(audit.examine(Lab(lab.run, lab.profile, "audit"))) == conclusion
    assert len(server.requests) == before


@pytest.mark.slow
def test_the_cost_is_true_and_the_cache_was_used_as_far_as_it_says(serve):
    server = serve(HEALTHY["plain"].make)
    lab = lab_on(server, stage="audit")
    requests, prefilled, written, again = numbers(audit.cost(lab)[0])
    conclusion = audit.conclude(audit.examine(lab))
    assert requests == pytest.approx(len(server.requests), rel=0.25)
    assert written == pytest.approx(server.written, rel=0.25)
    assert prefilled + again == pytest.approx(server.prefilled + server.hits, rel=0.1)
    assert prefilled < 100_000
    used, served = numbers(conclusion.lines[1])
    assert 90_000 < used <= served <= server.prefilled + server.written


def test_a_model_that_talks_in_place_of_a_call_is_no_wrong_server(model):
    conclusion = audited(model(calls_tools=False), TINY)[1]
    assert conclusion.verdict == "passed" and "tools" in with_status(conclusion, "passed")


def test_what_a_server_cannot_offer_does_not_apply(model):
    server = model(logprobs=False, limit=2048, caches=False)
    conclusion = audited(server, "audit.streams=1")[1]
    assert conclusion.verdict == "passed"
    assert with_status(conclusion, "skipped") == {"cache", "streams", "thinking", "decode"}
    assert conclusion.gaps()[0].startswith("Does not apply: a part of length. A length of 3,000")


def busy(asked):
    asked.status = 429


def thinks_on(asked):
    if asked.thinks:
        asked.thought, asked.said, asked.finish = ["Let me see."], [], "length"


@pytest.mark.parametrize(
    ("fault", "habits", "check"),
    [
        (
            when(lambda a: a.streamed and a.limit == 64 and not KEY.search(a.prompt), busy),
            {},
            "decode",
        ),
        (when(lambda a: a.streamed and a.tokens > 900, busy), {}, "streams"),
        (when(lambda a: a.tokens > 900, busy), {}, "length"),
        (when(lambda a: a.tokens > 900, lambda a: setattr(a, "status", 400)), {}, "length"),
        (thinks_on, {}, "thinking"),
        (thinks_on, {"thinks": "always"}, "short"),
    ],
)
def test_a_check_without_evidence_is_not_judged(model, fault, habits, check):
    server = model(fault, **{"thinks": "if asked"} | habits)
    conclusion = audited(server, FEW)[1]
    assert conclusion.verdict == "not judged" and check in with_status(conclusion, "not judged")
    assert conclusion.badges[0]["status"] == "not judged"


def test_streams_that_did_not_overlap_are_not_judged_and_are_asked_again(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asking, "most_at_once", lambda spans: 1)
        lab, conclusion = audited(model(), TINY)
    assert with_status(conclusion, "not judged") == {"streams"}
    assert audit.conclude(audit.examine(lab)).verdict == "passed"


def test_the_ids_and_prompts_of_stored_probes_do_not_change():
    probes = [Probe("chat", 254), Chat("plain", True, False, 64)]
    assert (
        files.digest([asdict(probe) for probe in probes], list(map(str, probes)))
        == "f66bc02650e6fd44"
    )


@pytest.mark.parametrize("stored", ["a loop", "broken JSON", "the key of another request"])
def test_a_stored_flaw_can_be_translated(stored):
    assert judging.describe_flaw(stored).template == stored


def test_a_check_passes_only_if_it_judged_something_and_left_nothing_open():
    card = Scorecard()
    assert card.status("cache") == "not judged"
    card.skip("cache", "A part is not offered.")
    assert card.status("cache") == "skipped"
    card.mark_judged("cache")
    assert card.status("cache") == "passed"
    card.leave_open("cache", "Too few.")
    assert card.status("cache") == "not judged"


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9)), min_size=1))
def test_the_most_at_once_is_what_counting_gives(drawn):
    spans = [(start, start + length) for start, length in drawn]
    counts = [sum(start <= moment <= end for start, end in spans) for moment in range(30)]
    assert asking.most_at_once(spans) == max(counts)


@pytest.mark.parametrize(
    ("top", "impossible"),
    [
        ({" a": -0.1, " b": -2.5}, False),
        ({" a": -0.1, " b": -7.0}, True),
        ({" a": -0.01}, True),
        ({" a": -2.0, " c": -2.1, " d": -2.2, " e": -2.3, " f": -2.4}, False),
        ({" a": -0.4, " c": -1.7, " d": -3.0, " e": -4.3, " f": -5.6}, True),
    ],
)
def test_a_near_tie_is_no_impossible_token(top, impossible):
    assert continuation.is_impossible(Step(" b", {" b": -2.0}), Step(" a", top)) == impossible


def shape(*roles):
    return lambda asked: asked.roles[-len(roles) :] == list(roles)


def broken_arguments(asked):
    asked.calls = [("get_locker_code", '{"locker": 1{"locker": 12}')]


def prose_first(asked):
    asked.said.insert(0, "Here it is: ")


def samples_wrongly(asked):
    if asked.body.get("logprobs") and len(asked.said) > 99:
        asked.said[99:] = [" zebra"]
        asked.top[100:] = []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "habits", "check", "words"),
    [
        (when(shape("assistant"), no_text), {}, "conversations", "assistant's message at the end"),
        (when(shape("user", "user"), wrong_digit), {}, "conversations", "two user messages"),
        (
            when(lambda a: a.streamed and "tool" in a.roles, no_text),
            {},
            "tools",
            "After a tool's result, when streamed,",
        ),
        (
            when(lambda a: "tools" in a.body and "locker 12" in a.prompt, broken_arguments),
            {},
            "tools",
            "a broken tool call",
        ),
        (
            when(lambda a: a.thinks and "response_format" in a.body, prose_first),
            {},
            "structured",
            "with thinking on, the reply has broken JSON",
        ),
        (
            when(lambda a: a.thinks, at_times(0.1, ends_in_reasoning)),
            {"reasoning_field": None},
            "thinking",
            "inside its reasoning",
        ),
        (lambda a: impossible_token(a, 0.01), {"echoes": False}, "decode", "' zebra'"),
        (samples_wrongly, {"echoes": False}, "decode", "step 100 wrote ' zebra'"),
        (
            when(lambda a: a.roles and not a.streamed, at_times(0.2, end_token)),
            {},
            None,
            "a parser's leak",
        ),
    ],
)
def test_other_faults_of_the_same_kinds(model, fault, habits, check, words):
    server = model(fault, **{"thinks": "if asked"} | habits)
    finding = audited(server, FEW)[1].facts["findings"][0]
    assert check in (None, finding["check"]) and words in finding["message"]
    assert "AITER" not in finding["message"]


@pytest.mark.slow
def test_recall_that_fades_is_not_given_a_sharp_edge(model):
    def fades(asked):
        if asked.rng.random() < (asked.tokens - 1100) / 1200:
            wrong_digit(asked)

    servers = [model(fades, seed) for seed in range(3)]
    said = [audited(each, "audit.samples=0")[1].facts["findings"][0]["message"] for each in servers]
    assert any("no sharp edge" in each for each in said)
    assert all("found: 5 of 5" in each for each in said if "right at" in each)


def test_a_loop_at_one_place_is_found_in_a_model_that_has_to_be_forced_on(model):
    fault = when(lambda asked: len(asked.said) > 700, lambda asked: asked.fill(" no", 700))
    (finding,) = audited(model(fault, ends_after=500))[1].facts["findings"]
    assert finding["check"] == "long_answer"


def test_drafts_that_are_never_accepted_are_a_finding(model):
    server = model()
    server.accepts = 0.04
    (finding,) = examined(server, TINY).findings
    assert (finding.check, finding.code) == ("drafts", Fault.REJECTED_DRAFTS)
    assert "only 4%" in finding.line


def test_a_model_that_evades_in_chat_is_asked_in_completions(model):
    def evades(asked):
        if "messages" in asked.body and asked.tokens > 900:
            asked.said = ["It is a secret."]

    conclusion = audited(model(evades), FEW, "model.stand_in=true")[1]
    assert conclusion.verdict == "passed" and "as a completion it found it" in conclusion.gaps()[0]
    assert audited(model(evades), FEW)[1].verdict == "failed"


@pytest.mark.parametrize(
    ("symptom", "words"),
    [
        (lambda asked: setattr(asked, "status", 500), "the request failed: it broke"),
        (lambda asked: setattr(asked, "tokens", 2048), "read 2,048 of about 2,815"),
    ],
)
def test_a_crash_and_a_truncated_prompt_are_findings(model, symptom, words):
    (finding,) = audited(model(when(lambda a: a.tokens > 2048, symptom)))[1].facts["findings"]
    assert finding["check"] == "length" and words in finding["message"]


def test_misses_at_random_lengths_are_a_finding_when_they_are_many(model):
    server = model(when(lambda asked: asked.rng.random() < 0.3, wrong_digit), seed=3)
    assert audited(server)[1].verdict == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("symptom", [wrong_digit, loop])
def test_a_fault_that_comes_and_goes_is_not_blamed_on_a_token_count(model, symptom):
    for seed in range(3):
        fault = when(lambda a: a.tokens > 900, at_times(0.6, symptom))
        server = model(fault, seed)
        lab = pinned(lab_on(server, SMALL, "audit={streams: 1, samples: 0}", stage="audit"), seed)
        assert [finding.check for finding in audit.examine(lab).findings] == ["length"]


@pytest.mark.parametrize(
    ("stand_in", "reach", "verdict"),
    [(True, 900, "passed"), (True, 800, "failed"), (False, 900, "failed")],
)
def test_only_a_stand_in_may_lose_the_start_just_short_of_its_limit(
    model, stand_in, reach, verdict
):
    def short_sighted(asked):
        if asked.tokens > reach and KEY.search(asked.prompt[:100]):
            asked.said = ["The old chair."]

    server = model(short_sighted, limit=1024)
    server.model = "small"
    conclusion = audited(server, "audit={streams: 1, samples: 0}", f"model.stand_in={stand_in}")[1]
    assert conclusion.verdict == verdict
    assert ("the model's own" in " ".join(conclusion.gaps())) == (verdict == "passed")


def refuses(words="it broke"):
    return lambda asked: vars(asked).update(status=400, message=words)


def writes(*words, finish="length"):
    return lambda asked: vars(asked).update(said=list(words), finish=finish)


def thinks(asked):
    if "messages" in asked.body and "key" in asked.prompt and not asked.thinks:
        asked.said = [
            "<think>Let me look.",
            *(["</think>", *asked.said] * (asked.body["max_tokens"] > 99)),
        ]
        asked.finish = "stop" if asked.body["max_tokens"] > 99 else "length"


@pytest.mark.parametrize(
    ("fault", "found", "words"),
    [
        (when(lambda a: "messages" in a.body, writes("It is a secret.")), "short", "Always"),
        (when(lambda a: a.tokens > 256, loop), "length", "right at 256 tokens, wrong at 257"),
        (when(lambda a: a.sampled, lambda a: setattr(a, "status", 500)), "sampling", "sampling at"),
        (
            lambda a: [setattr(a, "tokens", a.tokens + 2), a.tokens % 4 == 1 and loop(a)],
            "token_count",
            "remainder of 1 modulo",
        ),
    ],
)
def test_faults_that_could_pass_for_something_else(model, fault, found, words):
    (finding,) = audited(model(fault))[1].facts["findings"]
    assert finding["check"] == found and words in finding["message"]


@pytest.mark.parametrize(
    ("habit", "skipped"),
    [
        (thinks, []),
        (when(lambda a: "seed" in a.body, refuses()), []),
        (when(lambda a: a.tokens > 2000, refuses("Over the context length")), ["length"]),
        (
            when(lambda a: len(a.said) > 200, writes(*[" It was a good day for all."] * 20)),
            ["long_answer"],
        ),
    ],
)
def test_habits_that_could_pass_for_a_fault(model, habit, skipped):
    server = model(habit, thinks="if asked")
    conclusion = audited(server, "model.stand_in=true")[1]
    assert conclusion.verdict == "passed"
    assert [each["check"] for each in conclusion.facts["skipped"]] == skipped


@pytest.mark.parametrize(
    ("stand_in", "sentences", "verdict"),
    [(True, 2, "passed"), (True, 0, "failed"), (False, 2, "failed")],
)
def test_only_a_stand_in_may_ramble_into_a_loop_in_a_chat(model, stand_in, sentences, verdict):
    def rambles(asked):
        if asked.body.get("chat_template_kwargs", {}).get("thinking"):
            asked.said = [word for n in range(sentences) for word in (" It", " is", f" {n}", ".")]
            asked.fill(" a", len(asked.said))

    conclusion = audited(model(rambles), TINY, f"model.stand_in={stand_in}")[1]
    assert conclusion.verdict == verdict
    assert with_status(conclusion, "failed") <= {"thinking"}
    assert any("is excused: 3" in line for line in conclusion.warnings) == (verdict == "passed")


def test_a_check_whose_every_reply_was_excused_is_not_judged(model):
    def rambles(asked):
        asked.said = [word for n in range(4) for word in (" It", " is", f" {n}", ".")]
        asked.fill(" a", len(asked.said))

    server = model(when(lambda asked: "tools" in asked.body, rambles))
    conclusion = audited(server, TINY, "model.stand_in=true")[1]
    assert conclusion.verdict == "not judged" and with_status(conclusion, "not judged") == {"tools"}


def test_compare_names_the_check_that_turned(model):
    labs = [audited(model(fault), TINY)[0] for fault in (None, when(lambda a: a.cached, empty))]
    rows = compare.results(*(lab.run for lab in labs))
    assert [row["what"] for row in rows if row["verdict"] == "regression"] == ["audit, cache"]


@pytest.mark.slow
def test_the_command_says_its_cost_first_and_replays_a_finding(model, tmp_path):
    server = model(when(lambda asked: asked.cached, empty), thinks="if asked")
    small = ("--lengths", 512, "--streams", 2, "--samples", 2, "--output-tokens", 64)
    done = cli("audit", "--url", server.url, *small, "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == 1 and done.stderr.startswith("The audit sends about")
    assert (answer["ok"], answer["skipped"], answer["findings"][0]["check"]) == (False, [], "cache")
    again = ("--replay", answer["findings"][0]["request"])
    assert [cli_json("audit", "--url", s.url, *again)[0] for s in (server, model())] == [1, 0]
    (tmp_path / "other.json").write_text('{"check": "cache", "finding": "", "tries": 1}')
    done = cli("audit", "--url", server.url, "--replay", tmp_path / "other.json")
    assert done.returncode == 2 and "see 'rounds'" in done.stderr


def test_sampled_stories_that_stop_at_once_are_not_judged(model):
    def stops(asked):
        if asked.sampled and asked.top and asked.limit < 128:
            asked.said, asked.finish = ["OK."], "stop"

    conclusion = audited(model(stops), TINY)[1]
    assert with_status(conclusion, "not judged") == {"sampling"}
