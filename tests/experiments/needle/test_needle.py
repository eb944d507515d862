"""The needle test: its prompts, its judge, and the command `needle`."""

import functools
import itertools
import re
from random import Random

import pytest
from fake_server import KEY, TEMPLATE_TOKENS, count_words, find_keys
from helpers import ROOT, cli, cli_json, lab_on
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from dsv4lab import profile
from dsv4lab.client import prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle, stats
from dsv4lab.experiments.needle.asking import ask_planned
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import weights
from dsv4lab.server.weights import hubs


@functools.cache
def counter(name):
    if name == "words":
        return count_words
    folder = hubs.MINIATURE if name == "mini" else weights.require(profile.load("cpu").model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def counting_lab(count, calls, **settings):
    """A lab whose token counts come from `count`, and need no server."""

    class Counting(Endpoint):
        def count(self, prompt, style):
            calls.append(prompt)
            return count(prompt)

    loaded = profile.load("endpoint", {"needle": settings})
    lab = Lab(Run.create(loaded), loaded)
    lab.backend.endpoint = lambda: Counting("unused")
    return lab


def uneven_text(tmp_path):
    """Prose, code and figures in turn, whose tokens a byte differ widely."""
    code = "".join(
        f"def f_{n}(x: list[int]) -> int:\n    return x[{n}] ** 2 + {{'k': {n * 37}}}['k']\n\n"
        for n in range(900)
    )
    figures = " ".join(str(Random(n).random()) for n in range(600))
    (tmp_path / "own.txt").write_text("A plain sentence of easy words. " * 500 + figures + code)
    return tmp_path / "own.txt"


@pytest.mark.parametrize(
    "tokenizer", ["words", "mini", pytest.param("smol", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("filler", ["en", "zh", "own"])
def test_length_and_depth_are_within_their_tolerances(tmp_path, tokenizer, filler):
    count, rng = counter(tokenizer), Random(f"{tokenizer} {filler}")
    wording = {"text": uneven_text(tmp_path)} if filler == "own" else {"language": filler}
    for _ in range(25):
        settings = {"task": rng.choice(list(prompts.PASSKEYS_PER_TASK)), "seed": rng.randrange(99)}
        lab = counting_lab(count, [], **settings, **wording)
        trial = needle.Trial(int(2 ** rng.uniform(9.5, 15.5)), rng.choice([0, 1, rng.random()]), 1)
        prompt = needle.prompt(lab, trial)
        assert 0 <= trial.tokens - count(prompt) <= max(8, trial.tokens * 0.005), (trial, settings)
        task = needle.task_of(lab, trial)
        for other in task.needles[1:]:
            prompt = prompt.replace(other, "")
        before, after = (
            prompt.removeprefix(task.heading).removesuffix(task.question).split(task.needles[0])
        )
        assert count(before) / count(before + after) == pytest.approx(trial.depth, abs=0.02), trial


@pytest.mark.parametrize("filler", ["en", "zh", "own"])
@pytest.mark.slow
def test_a_million_tokens_take_at_most_five_counts_and_later_prompts_none(tmp_path, filler):
    calls, count = [], counter("smol")
    wording = {"text": uneven_text(tmp_path)} if filler == "own" else {"language": filler}
    lab = counting_lab(count, calls, seed=0, **wording)
    prompt = needle.prompt(lab, needle.Trial(1 << 20, 0.5))
    assert 0.995 * 2**20 <= count(prompt) <= 2**20
    assert len(calls) <= 5
    calls.clear()
    needle.prompt(lab, needle.Trial(1 << 19, 0.25))
    assert calls == [] or filler == "own"


@pytest.mark.parametrize(
    ("tokenize", "style"), [(True, "chat"), (False, "chat"), (False, "completion")]
)
def test_a_prompt_at_the_servers_limit_leaves_room_for_the_answer(serve, tokenize, style):
    server = serve(tokenize=tokenize, limit=2048)
    settings = f"needle={{lengths: [1K, 2K], style: {style}, max_tokens: 32, seed: 1}}"
    trials = ask_planned(lab_on(server, settings))
    assert [trial["outcome"] for trial in trials] == ["pass"] * 6
    assert all(1016 <= trial["prompt_tokens"] <= 1024 for trial in trials[:3])
    assert all(2000 <= trial["prompt_tokens"] <= 2016 for trial in trials[3:])
    assert len({trial["key"] for trial in trials}) == 6


def test_passkeys_differ_within_a_length_and_only_by_chance_agree_across_lengths():
    def passkey(seed, tokens, depth=0, repeat=0):
        trial = {"seed": seed, "tokens": tokens, "depth": depth, "repeat": repeat}
        return prompts.draw_task("single", "en", "chat", **trial).passkeys[0]

    places = list(itertools.product([percent / 100 for percent in range(101)], range(20)))
    assert len({passkey(5, 1024, *place) for place in places}) == len(places)
    assert sum(passkey(seed, 1024) == passkey(seed, 2048) for seed in range(3000)) <= 2


def test_a_length_over_the_limit_is_refused_before_any_trial(serve):
    server = serve(limit=2048)
    with pytest.raises(BadInput, match="over this server's limit"):
        ask_planned(lab_on(server, "needle.lengths=512,4K"))
    assert not [body for _, body in server.requests if body.get("max_tokens", 0) > 1]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (Reply('The key is "KITE_7913_ORBIT".'), "pass"),
        (Reply("**KITE\\_7913\\_ORBIT**"), "pass"),
        (Reply("口令是KITE_7913_ORBIT。"), "pass"),
        (Reply("KITE_7913_ORBIT. And then", finish_reason="length"), "pass"),
        (Reply("KITE_7912_ORBIT"), "wrong"),
        (Reply("KITE_79134_ORBIT"), "wrong"),
        (Reply("KITE_7913_ORBIT5"), "wrong"),
        (Reply("KITE_7913"), "wrong"),
        (Reply("KITE_7913_ORBIT or FERN_1111_JADE"), "wrong"),
        (Reply("KITE_1984_NOVA and more", finish_reason="length"), "wrong"),
        (Reply("No idea.", reasoning="KITE_7913_ORBIT", finish_reason="stop"), "wrong"),
        (Reply("", reasoning="KITE_7913_ORBIT", finish_reason="length"), "cut_off"),
        (Reply("It is KITE_79", finish_reason="length"), "cut_off"),
        (Reply(failure="error", status=500), "error"),
        (Reply(failure="timeout"), "timeout"),
    ],
)
def test_the_five_outcomes_stay_apart(reply, outcome):
    assert needle.judge(reply, ["KITE_7913_ORBIT"], ["FERN_1111_JADE"]) == outcome


@given(st.integers(0, 14), st.sampled_from("0123456789XZ"), st.booleans())
def test_any_edit_of_the_key_is_wrong_and_shown_as_a_near_miss(at, character, insert):
    key = "KITE_7913_ORBIT"
    edited = key[:at] + character + key[at + (not insert) :]
    if edited != key:
        assert needle.judge(Reply(f"It is {edited}."), [key]) == "wrong"
        assert needle.near_miss(f"It is {edited}.", [key]) == edited


def test_harder_tasks_need_the_right_key_or_all_of_them(serve):
    def outcomes(task, answer):
        settings = f"needle={{lengths: 512, depths: 0.5, task: {task}}}"
        return [t["outcome"] for t in ask_planned(lab_on(serve(answer=answer), settings))]

    def by_place(prompt):
        place = re.search(r"key for the (\w+)\?", prompt)[1]
        return re.search(rf'{place} is "(\w+)"', prompt)[1]

    assert outcomes("multi_key", by_place) == outcomes("multi_value", find_keys) == ["pass"]
    assert outcomes("multi_key", find_keys) == ["wrong"]
    assert outcomes("multi_value", lambda prompt: KEY.search(prompt)[0]) == ["wrong"]


def test_cached_tokens_confirms_cold_and_cached_and_a_disagreement_warns(serve):
    server = serve(answer=lambda prompt: "lost" if prompt in server.seen else find_keys(prompt))
    trials = ask_planned(lab_on(server, "needle={lengths: 512, depths: 0, compare_cached: true}"))
    (pair,) = needle.cached_pairs(trials)
    assert (pair["cold"], pair["cached"], pair["confirmed"]) == ("pass", "wrong", "yes")
    conclusion = needle.conclude(trials)
    assert "1 of 1" in conclusion.lines[0] and "another when cached" in conclusion.warnings[0]
    assert conclusion.verdict == "failed"


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_agrees_with_scipy(total, share):
    from scipy.stats import binomtest

    passed = round(total * share)
    expected = binomtest(passed, total).proportion_ci(method="wilson")
    assert stats.wilson(passed, total) == pytest.approx(expected, abs=1e-9)


def test_the_command_against_any_url(serve, monkeypatch):
    proxy = serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("VLLM_API_KEY", "very-private")
    replies = iter(
        [
            find_keys,
            lambda prompt: "very-private",
            lambda prompt: {"content": "Well, the notes", "finish": "length"},
            lambda prompt: {"status": 500},
            lambda prompt: {"raw": itertools.repeat(b" "), "gap_s": 0.05},
        ]
    )
    server = serve(answer=lambda prompt: next(replies)(prompt))
    server.key = "very-private"
    grid = ("--lengths", "1K", "--depths", "50%", "--repeats", 5, "--timeout", 2)
    status, answer = cli_json("needle", "--url", f"{server.url}/v1/", *grid)
    assert status == 1 and proxy.requests == []
    assert [trial["outcome"] for trial in answer["trials"]] == [
        "pass",
        "wrong",
        "cut_off",
        "error",
        "timeout",
    ]
    assert answer["cells"][0]["pass_rate"] == 0.5
    assert answer["trials"][0]["prompt_tokens"] > 1000 + TEMPLATE_TOKENS
    stored = "".join(p.read_text("latin-1") for p in (ROOT / answer["run"]).rglob("*.*"))
    assert (ROOT / answer["run"] / "stages" / "needle" / "figure-heatmap.png").is_file()
    assert answer["trials"][0]["key"] in stored and "very-private" not in stored


def test_the_command_names_a_mistake(serve):
    url = serve().url
    for arguments, message in (
        (("--depths", "2"), "over 1"),
        (("--lengths", ""), "No needle lengths"),
        (("--model", "faek"), "Did you mean 'fake'"),
        (("--text", "nowhere.txt"), "Cannot read"),
    ):
        done = cli("needle", "--url", url, *arguments)
        assert done.returncode == 2 and message in done.stderr


def test_untagged_thinking_and_an_aborted_request_are_no_answers(serve):
    replies = iter(["length", "abort"])
    server = serve(
        answer=lambda prompt: {"content": f"Is it {find_keys(prompt)} or", "finish": next(replies)}
    )
    trials = ask_planned(
        lab_on(server, "requests.thinking=true", "needle={lengths: 512, depths: [0, 1]}")
    )
    assert [trial["outcome"] for trial in trials] == ["cut_off", "error"]


def test_a_prompt_shortened_for_the_answers_sake_is_warned_of(serve):
    trials = ask_planned(
        lab_on(serve(limit=4096), "needle={lengths: 4K, depths: 0, max_tokens: 1K}")
    )
    assert "a prompt of 4K had only 30" in needle.conclude(trials).warnings[0]


def test_a_run_never_mixes_two_models_at_one_address(lab_for, serve):
    server = serve()
    lab = lab_for("engine.kind=external", f"engine.url={server.url}")
    needle.ask(lab, needle.Trial(512, 0))
    server.model = "another"
    with pytest.raises(BadInput, match="now serves another"):
        ask_planned(Lab(lab.run, lab.profile, "needle"))


def test_a_key_is_masked_as_it_is_sent_and_a_pasted_quote_is_named(serve, monkeypatch):
    url = serve(answer=lambda prompt: {"status": 401, "content": "not very-private"}).url
    monkeypatch.setenv("VLLM_API_KEY", "very-private\r")
    assert "very-private" not in cli("needle", "--url", url, "--lengths", 512).stdout
    monkeypatch.setenv("VLLM_API_KEY", "\u201cabc\u201d")
    assert "curly quote" in cli("needle", "--url", url).stderr


def test_a_judge_that_answers_in_words_is_refused_and_never_passes_a_miss(serve):
    lab = lab_on(serve(answer=lambda prompt: "I do not know."))
    wording = needle.Wording(judge=lambda answer, key: "pass" if key in answer else "wrong")
    with pytest.raises(BadInput, match="True or False"):
        needle.ask(lab, needle.Trial(512, 0), wording)
    assert lab.run.records.of("needle") == [] and len(lab.run.records.of("unjudged")) == 1


def test_a_near_miss_is_found_for_a_key_in_lower_case():
    assert needle.near_miss("It is cobalt-7392.", ["cobalt-7391"]) == "cobalt-7392"


def test_the_heatmap_shades_each_cell_and_has_the_start_of_the_prompt_at_the_top():
    outcomes = {(0, 512): "pass", (0, 1024): "wrong", (1, 512): "error"}
    trials = [{"depth": d, "target_tokens": n, "outcome": o} for (d, n), o in outcomes.items()]
    (axes,) = needle.heatmap(trials).axes
    assert axes.collections[0].get_array().tolist() == [[1, 0], [None, None]]
    assert [text.get_text().split()[0] for text in axes.texts] == ["✓", "✗", "1", "not"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0%", "100%"]
    assert axes.yaxis_inverted()


def test_one_needle_imports_no_library_that_it_does_not_need(serve, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = cli("needle", "--url", serve().url, "--lengths", "1K", "--depths", 0)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "httpx2" in imported
    assert not imported & {"aiohttp", "openai", "pandas", "scipy", "seaborn"}
