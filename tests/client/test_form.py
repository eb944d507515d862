"""Flaws in a reply's form, and the texts that only look like them."""

import string
from random import Random

import pytest
from fake_model import VOCABULARY
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab.client import form, prompts
from dsv4lab.client.reply import Reply

NOTES = "Notes 123456:" + prompts.generated_filler("en", 0).piece(0, 3000) + "\n\nWhat is the key?"
KEY = "KITE_7913_ORBIT"


def kind(text, prompt=NOTES, **options):
    flaw = form.find(text, prompt, **options)
    return flaw and flaw.kind


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        (" the" * 16, form.LOOP),
        (f"{KEY}!!!!!!!!", form.LOOP),
        (f"{KEY}." + " and so on" * 9 + " and", form.LOOP),
        ("Once" + " no" * 20 + " and then it went on well.", form.LOOP),
        ("I have to look for the key in these long notes. " * 9, form.LOOP),
        ("0" * 64, form.LOOP),
        (f"{KEY}<｜begin▁of▁sentence｜>", form.SPECIAL),
        (f"{KEY}<|im_end|>", form.SPECIAL),
        (f"{KEY} <unk>", form.SPECIAL),
        (f"{KEY}</｜DSML｜invoke>", form.MARKUP),
        (f"It \ufffds {KEY}", form.BROKEN),
        (f"ItĠisĠ{KEY}", form.BROKEN),
        (f"The key 的 is {KEY}.", form.STRAY),
        (f"{KEY} ключ", form.STRAY),
        (f"{KEY} 爾鹏，驪魎", form.STRAY),
        (NOTES[:60], form.ECHO),
        (f"{KEY} " + NOTES[900:1200].replace(" ", "\n", 3), form.ECHO),
    ],
)
def test_each_flaw_is_named(text, flaw):
    assert kind(text, cut=True) == flaw


@pytest.mark.parametrize(
    "text",
    [
        f'The secret retrieval key is "{KEY}". It is a key. It is a key. It is a key.',
        f"口令是 {KEY}。",
        f"密钥是 {KEY}",
        "| a | b |\n|" + "-" * 60 + "|" + "-" * 60 + "|\n| 1 | 2 |",
        "Nooooooooooo, she said. Hahahahahahahahaha! It cost 1000000000000 in all.",
        "The café's naïve α ≤ π. 🙂",
        "A character that is cut in two: \ufffd",
        f"The notes say:{NOTES[500:600]} So it is {KEY}.",
    ],
)
def test_a_sound_text_has_none(text):
    assert kind(text, cut=True) is None


def test_what_the_prompt_or_the_model_explains_is_no_flaw():
    assert kind("It is 你好 in Chinese.", "Translate 你好.") is None
    assert kind("The tag is <|im_end|>.", "What does <|im_end|> mean?") is None
    assert kind("It is a key that is hidden in the old box. " * 20, model="weak") is None
    assert kind(" the" * 20, model="weak") == form.LOOP
    four = f'The secret retrieval key is "{KEY}". ' * 4
    assert [kind(four, cut=True, model=m) for m in ("any", "strong")] == [None, form.LOOP]
    assert kind(NOTES[:400], copies=True) is None


words = st.lists(st.sampled_from(VOCABULARY), unique=True, min_size=1, max_size=40)


@given(words, words, st.integers(8, 30), st.floats(0, 1))
def test_any_unit_that_repeats_to_the_end_is_found_where_it_starts(before, unit, times, share):
    head, unit = "Then" + "".join(before) + ",", "".join(unit)
    flaw = form.find(head + unit * times + unit[: int(share * len(unit))], cut=True)
    assert flaw.kind == form.LOOP and flaw.at == len(head)


@given(st.integers(0, 10**6), st.sampled_from(["en", "zh"]))
def test_monotonous_prose_is_no_loop(seed, language):
    text = prompts.generated_filler(language, seed).deck.decode()
    assert form.find(text, "写一个故事。") is None


def noise(rng):
    return "".join(rng.choices(string.ascii_letters, k=rng.randint(2, 6)))


def syllables(rng):
    """Each is shaped like a word, so only their novelty gives them away."""
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))


@given(st.integers(0, 10**6), st.sampled_from([noise, syllables]), st.sampled_from([" ", "-"]))
def test_debris_is_found_near_its_start(seed, piece, between):
    rng = Random(seed)
    prose = prompts.generated_filler("en", seed).piece(0, rng.randrange(2000, 5000))
    flaw = form.debris(prose + " " + between.join(piece(rng) for _ in range(150)))
    assert flaw.kind == form.DEBRIS and abs(flaw.at - len(prose)) < 250
    assert form.debris(prose) is None


@pytest.mark.parametrize(
    "kind",
    [form.EMPTY, form.LOOP, form.ECHO, form.STRAY, form.UNFINISHED, form.DEBRIS, *form.LEAKS],
)
def test_each_stored_kind_has_a_sentence_of_its_own(kind):
    assert form.describe(kind).template == kind


def test_technical_prose_is_no_debris():
    for page in ("README.md", "docs/methods.md", "docs/audit.md", "README.zh-CN.md"):
        lines = (ROOT / page).read_text().splitlines()
        prose = " ".join(line for line in lines if not set(line) & set("`|$/"))
        assert len(prose) > 300 and form.debris(prose) is None, page


@given(st.text(), st.text(), st.booleans())
def test_a_flaw_lies_within_any_text(text, prompt, cut):
    flaw = form.find(text, prompt, cut=cut)
    assert flaw is None or 0 <= flaw.at < len(text)


@pytest.mark.parametrize(
    ("reply", "flaw", "garbled"),
    [
        (Reply("", finish_reason="length", completion_tokens=64), form.EMPTY, True),
        (Reply(" \n", finish_reason="stop"), form.EMPTY, True),
        (Reply("", finish_reason="length", completion_tokens=1), None, False),
        (Reply("", finish_reason="length", reasoning_tokens=64), None, False),
        (Reply("", reasoning="嗯, " + NOTES[:400], finish_reason="length"), None, False),
        (Reply("", reasoning=" the" * 64, finish_reason="length"), form.LOOP, False),
        (Reply("", reasoning="Let me see", finish_reason="stop"), form.UNFINISHED, True),
        (Reply("", reasoning="Let me see", tool_calls=[{}], finish_reason="stop"), None, False),
        (Reply("", tool_calls=[{}], finish_reason="tool_calls"), None, False),
    ],
)
def test_empty_text_and_thinking_are_told_apart(reply, flaw, garbled):
    inspected = reply.inspected(NOTES)
    assert (inspected.record().get("flaw"), inspected.garbled) == (flaw, garbled)
