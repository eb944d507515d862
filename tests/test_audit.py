"""The audit, against servers that go wrong as those of public reports did."""

import json
import re
from random import Random

import pytest
from fake_model import KEY, FakeModel, likeliest
from helpers import cli, cli_json, lab_on

from dsv4lab.experiments import audit
from dsv4lab.experiments.audit import replay
from dsv4lab.lab import Lab
from dsv4lab.report import compare

SMALL = "audit={lengths: [1K, 3000], streams: 8, samples: 16, output_tokens: 900}"


@pytest.fixture
def model(serve):
    return lambda *fault, **options: serve(FakeModel, *fault, **options)


def audited(server, *settings):
    lab = lab_on(server, SMALL, *settings, stage="audit")
    return lab, audit.conclude(audit.examine(lab))


def numbers(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


def loop(asked):
    asked.fill(" the")


def empty(asked):
    asked.fill("")


def echo(asked):
    asked.said, asked.finish = [asked.prompt[:250]], "length"


def wrong_digit(asked):
    if key := KEY.search("".join(asked.said)):
        asked.said = [re.sub(r"\d_", lambda digit: f"{9 - int(digit[0][0])}_", key[0])]


def neighbours_key(asked):
    asked.said = KEY.findall(" ".join(asked.others))[:1] or asked.said


def markup(asked):
    asked.said.insert(len(asked.said) // 2 + 3, " </｜DSML｜invoke>")


def stray(asked):
    asked.said.insert(len(asked.said) // 2, "的")


def when(condition, symptom):
    return lambda asked: condition(asked) and symptom(asked)


def other_logprobs(asked):
    asked.top[1:] = [likeliest([asked.rng.random()]) for _ in asked.top[1:]]


def no_numbers(asked):
    asked.top[1:] = [dict.fromkeys(top) for top in asked.top[1:]]


def between(wanted):
    """The finding gives a value that was right and one that was wrong, around this one."""
    return lambda said: min(numbers(said)[:2]) <= wanted < max(numbers(said)[:2])


def faults(rng):
    """By name: the fault, the check that has to find it, and a test of what that says."""
    length, remainder, streams = rng.randrange(400, 2990), rng.randrange(4), rng.randrange(1, 8)
    late, rate, off = rng.randrange(100, 800), rng.uniform(0.025, 0.2), rng.choice((-1, 0, 1))

    def says(words):
        return lambda said: words in said

    found = {
        "NaN logits": (empty, "short", says("Always")),
        "one token": (lambda asked: asked.fill("!"), "short", says("Always")),
        "cache": (when(lambda a: a.cached and a.tokens > length, empty), "cache", says("cache")),
        "cache, a wrong key": (when(lambda a: a.cached, wrong_digit), "cache", says("cache")),
        "boundary": (
            when(lambda a: a.tokens > length - 200 and a.tokens % 256 == off % 256, wrong_digit),
            "token_count",
            says(f"a multiple of 256, {off:+}"),
        ),
        "window": (when(lambda a: a.tokens % 256 == 128, loop), "token_count", says("of 128, +0")),
        "long": (
            when(lambda a: len(a.said) > late, lambda a: a.fill(" and so on", late)),
            "long_answer",
            lambda said: late / 3 < numbers(said)[0] <= late,
        ),
        "decode": (other_logprobs, "decode", says("In decoding, the logprobs differ")),
        "decode, NaN": (no_numbers, "decode", says("not numbers")),
        "decode, long": (
            when(lambda a: a.tokens > 900, other_logprobs),
            "decode",
            says("a prompt"),
        ),
        "decode, busy": (when(lambda a: a.streams > 2, other_logprobs), "decode", says("streams")),
    }
    for symptom in (loop, echo, wrong_digit):
        fault = when(lambda a: a.tokens > length, symptom)
        found[f"length, {symptom.__name__}"] = fault, "length", between(length)
    for name, least in (("short", 0), ("long", min(length, 2800))):
        fault = when(
            lambda a, least=least: a.tokens > least and a.tokens % 4 == remainder, wrong_digit
        )
        found[f"remainder, {name}"] = fault, "token_count", says(f"of {remainder} modulo 4")
    for symptom in (loop, wrong_digit, neighbours_key, markup):
        fault = when(lambda a: a.streams > streams, symptom)
        found[f"streams, {symptom.__name__}"] = fault, "streams", between(streams)
    for symptom in (stray, loop):
        fault = when(lambda a: a.sampled and a.rng.random() < rate, symptom)
        found[f"sampling, {symptom.__name__}"] = fault, "sampling", says("When sampling")
    return found


def pinned(lab, seed):
    with lab.run.editing() as info:
        info["seed"] = seed
    return lab


QUICK = ("one token", "length, echo", "remainder, long", "streams, markup", "long", "decode")
EVERY = [pytest.param(name, 0, marks=pytest.mark.slow) for name in faults(Random(0))]


@pytest.mark.parametrize(("name", "seed"), [*((name, 1) for name in QUICK), *EVERY])
def test_each_fault_fails_with_its_condition_and_a_request_that_shows_it(model, name, seed):
    rng = Random(f"{name} {seed}")
    fault, check, is_named = faults(rng)[name]
    server = model(fault, seed, tokenize=rng.random() < 0.5)
    more = ["audit.samples=240"] if check == "sampling" else []
    lab = pinned(lab_on(server, SMALL, *more, stage="audit"), seed)
    conclusion = audit.conclude(audit.examine(lab))
    (finding,) = conclusion.facts["findings"]
    assert not conclusion.passed and finding["check"] == check, finding
    assert is_named(finding["message"]) and "Try " in finding["message"], finding
    stored = replay.load(lab.run.path / finding["request"])
    assert not replay.run(lab_on(server, stage="audit"), stored).passed
    healthy = stored.model_copy(update={"tries": 1})
    assert replay.run(lab_on(model(), stage="audit"), healthy).passed


def healthy(model, seed):
    """A sound server with its own habits, and a model that now and then misses or slips."""
    rng = Random(seed)
    miss_rate, slip_rate = rng.choice((0, 0.02)), rng.choice((0, 0.003))

    def weakness(asked):
        if asked.rng.random() < miss_rate:
            wrong_digit(asked)
        if asked.sampled and "top_k" not in asked.body and asked.rng.random() < slip_rate:
            stray(asked)
        if asked.body.get("ignore_eos") and server.ends_after:
            asked.fill(" again", asked.rng.randrange(server.ends_after, 5000))

    habits = {"tokenize": rng.random() < 0.5, "logprobs": rng.random() < 0.8}
    habits |= {"limit": rng.choice((None, 1024, 8192)), "ends_after": rng.choice((None, 60, 300))}
    server = model(weakness, seed, **habits)
    server.patience_s, server.noise = 0, rng.choice((0, 0.05))
    server.echoes, server.reports_cache = rng.random() < 0.5, rng.random() < 0.5
    server.accepts = rng.choice((None, 0.3, 0.76))
    return server


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 100), marks=pytest.mark.slow)])
def test_a_healthy_server_passes_whatever_the_seed(model, seeds):
    few = "audit={lengths: 1K, streams: 4, samples: 8, output_tokens: 600}"
    for seed in seeds:
        lab = pinned(lab_on(healthy(model, seed), few, stage="audit"), seed)
        assert audit.examine(lab).findings == [], seed


def test_every_count_is_exact_and_every_stream_has_its_own_key(model):
    lab, conclusion = audited(server := model(limit=3000))
    assert conclusion.passed and conclusion.warnings == []
    records = lab.run.records.of("audit")
    counts = {r["prompt_tokens"] for r in records if r["check"] in ("short", "length")}
    assert {254, 255, 256, 257, 383, 384, 385, 1023, 1024, 1025, 2815, 2816, 2817, 2934} <= counts
    keys = [(r["batch"], r["key"]) for r in records if r["check"] == "streams"]
    assert len(set(keys)) == len(keys) == 16
    said = numbers(audit.cost(lab)[0])
    assert said[0] == pytest.approx(len(server.requests) - 7, rel=0.2)  # less the other traffic
    before = len(server.requests)
    assert audit.conclude(audit.examine(Lab(lab.run, lab.profile, "audit"))) == conclusion
    assert len(server.requests) == before


def test_what_cannot_be_checked_is_listed_as_skipped(model):
    server = model(logprobs=False, limit=2048, fault=lambda asked: setattr(asked, "cached", False))
    skipped = audited(server, "audit.streams=1")[1].facts["skipped"]
    assert [each["check"] for each in skipped] == ["length", "cache", "streams", "decode"]


def test_a_loop_at_one_place_is_found_in_a_model_that_has_to_be_forced_on(model):
    fault = when(lambda asked: len(asked.said) > 700, lambda asked: asked.fill(" no", 700))
    (finding,) = audited(model(fault, ends_after=500))[1].facts["findings"]
    assert finding["check"] == "long_answer"


def test_drafts_that_are_never_accepted_are_a_finding(model):
    server = model()
    server.accepts = 0.04
    (finding,) = audited(server)[1].facts["findings"]
    assert finding["check"] == "drafts" and "only 4%" in finding["message"]


def test_a_model_that_evades_in_chat_is_asked_in_completions(model):
    def evades(asked):
        if "messages" in asked.body and asked.tokens > 900:
            asked.said = ["It is a secret."]

    conclusion = audited(model(evades))[1]
    assert conclusion.passed and "as a completion it found it" in conclusion.warnings[0]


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
    assert not audited(server)[1].passed


@pytest.mark.slow
@pytest.mark.parametrize("symptom", [wrong_digit, loop])
def test_a_fault_that_comes_and_goes_is_not_blamed_on_a_token_count(model, symptom):
    for seed in range(4):
        server = model(when(lambda a: a.tokens > 900 and a.rng.random() < 0.6, symptom), seed)
        lab = pinned(lab_on(server, SMALL, "audit={streams: 1, samples: 0}", stage="audit"), seed)
        assert [finding.check for finding in audit.examine(lab).findings] == ["length"]


@pytest.mark.parametrize(
    ("name", "reach", "passed"), [("small", 900, True), ("small", 800, False), ("V4", 900, False)]
)
def test_only_a_small_model_may_lose_the_start_just_short_of_its_limit(model, name, reach, passed):
    def short_sighted(asked):
        if asked.tokens > reach and KEY.search(asked.prompt[:100]):
            asked.said = ["The old chair."]

    server = model(short_sighted, limit=1024)
    server.model, server.patience_s = name, 0
    conclusion = audited(server, "audit={streams: 1, samples: 0}")[1]
    assert conclusion.passed == passed == ("the model's own" in conclusion.warnings[0])


def refuses(words="it broke"):
    return lambda asked: vars(asked).update(status=400, message=words)


def writes(*words, finish="length"):
    return lambda asked: vars(asked).update(said=list(words), finish=finish)


def thinks(asked):
    if "messages" in asked.body and "key" in asked.prompt:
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
        (when(lambda a: a.tokens > 900, refuses()), "length", "it broke"),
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
        (when(lambda a: "seed" in a.body, refuses()), ["sampling", "long_answer"]),
        (when(lambda a: a.tokens > 2000, refuses("Over the context length")), ["length"]),
        (
            when(lambda a: len(a.said) > 200, writes(*[" It was a good day for all."] * 20)),
            ["long_answer"],
        ),
    ],
)
def test_habits_that_could_pass_for_a_fault(model, habit, skipped):
    server = model(habit)
    server.patience_s = 0
    conclusion = audited(server)[1]
    assert conclusion.passed and [each["check"] for each in conclusion.facts["skipped"]] == skipped


def test_compare_names_the_check_that_turned(model):
    labs = [audited(model(fault))[0] for fault in (None, when(lambda a: a.cached, empty))]
    rows = compare.results(*(lab.run for lab in labs))
    assert [row["what"] for row in rows if row["verdict"] == "regression"] == ["audit, cache"]


def test_the_command_says_its_cost_first_and_replays_a_finding(model, tmp_path):
    server = model(when(lambda asked: asked.cached, empty))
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
