"""Input that is too large is refused in a short message, and a huge answer is judged."""

import functools
import json
import re
from random import Random

import pytest
from helpers import cli, cli_json
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.base.typed import values
from dsv4lab.client import form, stream
from dsv4lab.client.endpoint import Endpoint, connect
from dsv4lab.client.reply import Reply, hit_cache
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle
from dsv4lab.experiments.needle.judging import PASSKEY_LIKE

DEEP_KEY = ".".join(["a"] * 2000)
DEEP = functools.reduce(lambda inner, _: {"a": inner}, range(2000), 1)
MANY = ",".join(map(str, range(200, 40_200)))
NEEDS_SWEEP = pytest.mark.needs("sweep")
TIMEOUTS = ["requests.timeout_s", *(f"engine.{n}_timeout_s" for n in ("start", "health", "stop"))]


def refusal(*arguments):
    with pytest.raises(BadInput) as raised:
        profile.load(*arguments)
    assert len(str(raised.value)) < 300
    return str(raised.value)


@pytest.mark.parametrize("given", ["1e30", "1e9h", "9" * 70, "nan", "inf", 1e30, float("inf"), -1])
def test_no_duration_may_be_endless(given):
    for key in TIMEOUTS:
        assert re.search("over the limit|is not a duration", refusal("cpu", {key: given}))


def test_the_longest_timeout_works_and_a_stored_longer_one_opens(serve):
    stored = profile.load("cpu").model_dump(mode="json") | {"requests": {"timeout_s": 1e30}}
    longest = profile.from_json(stored, "run").requests.timeout_s
    endpoint = connect(serve().url, timeout_s=longest)
    assert endpoint.unhealthy(longest) is None
    assert not stream.ask(endpoint, ["Hello"], "chat", max_tokens=4)[0].failure
    for seconds in (2 * longest, float("nan"), 0):
        with pytest.raises(BadInput, match="A timeout must be"):
            Endpoint(endpoint.url).unhealthy(seconds)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "--timeout", "1e30"], "over the limit of 1,000,000,000 seconds"),
        (["needle", "--lengths", ",".join(["9"] * 40_000)], "more than 10,000 values"),
    ],
    ids=range(2),
)
def test_a_command_refuses_before_it_asks(words, message, serve):
    server = serve()
    done = cli(*words, "--url", server.url)
    assert (done.returncode, server.requests) == (2, [])
    assert message in done.stderr and len(done.stderr) < 300


def test_an_error_of_the_system_is_one_json_object_too():
    status, answer = cli_json("verify", "x" * 300)
    assert (status, answer["ok"]) == (1, False) and "name too long" in answer["error"]


@pytest.mark.parametrize("text", [r"\UFFFFFFFF", r"\U00110000", r"C:\Users", r"\ud800", r"\0"])
def test_a_bad_escape_is_named(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(f'extends: cpu\nabout: "{text}"')
    assert "single quotes" in refusal(tmp_path / "mine.yaml")
    assert "single quotes" in refusal("cpu", [f'about="{text}"'])


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_text_that_is_written_for_set_is_read_back(text):
    assert values.parse(json.dumps(text), "x") == text


@pytest.mark.parametrize(
    "settings",
    [
        [f"{DEEP_KEY}=1"],
        [f"engine.flags.{DEEP_KEY}=1"],
        {"engine.flags": {DEEP_KEY: 1}},
        {"model.overrides": DEEP},
        pytest.param({"topk_sweep.arms.one": {DEEP_KEY: 1}}, marks=NEEDS_SWEEP),
        pytest.param(
            {"tool_calls.speculation_toggle": {DEEP_KEY: 1}}, marks=pytest.mark.needs("tool_calls")
        ),
        f"extends: cpu\nengine:\n  flags:\n    ? {DEEP_KEY}\n    : 1",
        pytest.param(
            f"extends: cpu\ntopk_sweep:\n  arms:\n    one:\n      ? {DEEP_KEY}\n      : 1",
            marks=NEEDS_SWEEP,
        ),
    ],
    ids=range(8),
)
def test_a_deep_key_is_refused(settings, tmp_path):
    (tmp_path / "mine.yaml").write_text(str(settings) if isinstance(settings, str) else "")
    arguments = [tmp_path / "mine.yaml"] if isinstance(settings, str) else ["cpu", settings]
    assert "nested more than 12 levels" in refusal(*arguments)


@pytest.mark.parametrize(
    "key", ["needle.lengths", pytest.param("topk_sweep.values", marks=NEEDS_SWEEP)]
)
def test_a_long_list_is_refused_in_every_form(key):
    text = MANY.replace(",", " ")
    for settings in ([f"{key}=[{MANY}]"], {key: text}, {key: [1] * 40_000}, {key: range(10**15)}):
        assert "more than 10,000 values" in refusal("cpu", settings)


@given(st.text("aZ7_-.", max_size=8))
def test_a_word_is_like_a_key_when_it_has_a_digit_and_a_joint(word):
    joined = bool(set(word) & set("_-")) and "7" in word
    assert bool(PASSKEY_LIKE.fullmatch(word)) == bool(joined or re.fullmatch("Z+_Z+", word))


@pytest.mark.parametrize("alphabet", ["0123456789", "abcdefgh "])
def test_a_huge_answer_is_judged(alphabet):
    """Work that grew with the square of the length would take hours."""
    text = "".join(Random(1).choices(alphabet, k=2_000_000))
    assert needle.judge(Reply(text=text, finish_reason="length"), ["KITE_1_A"]) == "cut_off"
    assert not (needle.names_a_passkey(text) or form.find(text, cut=True))


def test_a_huge_count_in_the_usage_is_no_count():
    usage = {"prompt_tokens": 10**400, "prompt_tokens_details": {"cached_tokens": 1}}
    reply = Reply.from_body(json.dumps({"choices": [{"text": "a"}], "usage": usage}).encode())
    assert hit_cache(reply.record()) is None
