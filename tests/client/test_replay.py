"""The file that --replay takes."""

import json

import pytest

from dsv4lab.client import replay
from dsv4lab.errors import BadInput

CHAT = {"messages": [{"role": "user", "content": "Hi\u2028there"}]}


def read(tmp_path, text):
    path = tmp_path / "requests.jsonl"
    path.write_text(text)
    return replay.read(path)


def test_each_line_is_a_round_and_only_the_request_is_sent(tmp_path):
    first = {"model": "x", "prompt": "2+2=", "stream": True, "max_tokens": 3, "expected": "4"}
    second = CHAT | {"temperature": 0.7, "max_completion_tokens": 9, "prompt": None}
    found = read(tmp_path, f"{json.dumps(first)}\n\n{json.dumps(second, ensure_ascii=False)}\n")
    (one,), (two,) = found.rounds
    assert one.body_for("m") == {"model": "m", "prompt": "2+2=", "max_tokens": 3, "temperature": 0}
    assert (one.style, one.expected, found.check) == ("completion", "4", None)
    assert two.body == CHAT | {"temperature": 0.7, "max_tokens": 9}
    assert (two.style, two.expected) == ("chat", None)


def test_one_body_may_take_several_lines(tmp_path):
    (request,) = read(tmp_path, json.dumps({"prompt": [1, 2]}, indent=2)).requests
    assert request.body == {"prompt": [1, 2], "max_tokens": 256, "temperature": 0}


def test_a_list_of_bodies_is_sent_in_order(tmp_path):
    found = read(tmp_path, json.dumps([{"prompt": "a", "expected": "b"}, CHAT], indent=2))
    assert [[request.expected for request in each] for each in found.rounds] == [["b"], [None]]


def test_an_audits_file_keeps_its_rounds_and_passkeys(tmp_path):
    entry = {"path": "/v1/chat/completions", "body": CHAT | {"max_tokens": 8}, "key": "red-7"}
    stored = {"check": "streams", "finding": "", "tries": 5, "rounds": [[entry, entry], [entry]]}
    found = read(tmp_path, json.dumps(stored))
    assert ([len(each) for each in found.rounds], found.tries) == ([2, 1], 5)
    assert (found.check, found.requests[0].expected) == ("streams", "red-7")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no request"),
        ('{"prompt": "a"}\nprompt', "line 2 is not JSON"),
        ('{"prompt": "a"}\n{"text": "a"}', "line 2 is not the body"),
        ('{"prompt": ["a", "b"]}', "is not the body"),
        ('{"prompt": "a", "expected": 4}', '"expected" must be'),
        ('{"prompt": "a", "expect": "b"}', 'has "expect". Call'),
        ("[]", "must hold 1 to"),
        ('[{"prompt": "a"}, 3]', "request 2 is not the body"),
        ('{"prompt": "a", "max_tokens": "8"}', '"max_tokens" must be'),
        ('{"rounds": [[]], "tries": 1}', "an audit stored"),
        ('{"rounds": [[3]], "tries": 1}', "A request in"),
        pytest.param("[" * 100_000, "line 1 is not JSON", id="deep"),
        pytest.param('{"prompt": "a"}\n' * 4097, "limit of 4,096", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)
