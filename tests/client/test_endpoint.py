"""One whole request: what is sent, and how each way of failing is told."""

import itertools

import pytest
from fake_server import Handler

from dsv4lab.client import form
from dsv4lab.client.endpoint import connect
from dsv4lab.client.reply import Reply, flaw_in_arguments


@pytest.mark.parametrize(("secret", "sent"), [("", "Bearer none"), (" abc\n", "Bearer abc")])
def test_a_request_is_json_with_the_exported_secret(serve, monkeypatch, secret, sent):
    seen = []
    post = Handler.do_POST
    monkeypatch.setattr(Handler, "do_POST", lambda self: (seen.append(self.headers), post(self)))
    monkeypatch.setenv("VLLM_API_KEY", secret)
    server = serve(answer=lambda prompt: prompt)
    assert connect(server.url).ask("你好", 4, stop=None).text == "你好"
    assert (seen[0]["Authorization"], seen[0]["Content-Type"]) == (sent, "application/json")
    assert server.requests[0][1]["stop"] is None


@pytest.mark.parametrize("status", [400, 408, 429, 500, 503])
def test_an_error_is_returned_with_its_status_and_is_not_asked_again(serve, status):
    server = serve(answer=lambda prompt: {"status": status, "content": "no"})
    reply = connect(server.url).ask("Hello.", 4, "completion")
    assert (reply.failure, reply.status, reply.error) == ("error", status, "no")
    assert len(server.requests) == 1


def test_a_redirect_is_an_error_and_is_not_followed(serve):
    other = serve()
    moved = {"status": 307, "headers": {"Location": f"{other.url}/v1/chat/completions"}}
    reply = connect(serve(answer=lambda prompt: moved).url).ask("Hello.", 4)
    assert (reply.failure, reply.status, other.requests) == ("error", 307, [])


def test_the_wait_for_a_busy_server_is_no_part_of_a_replys_time(serve):
    answers = iter([{"status": 429, "headers": {"Retry-After": "1"}}, "Fine."])
    reply = connect(serve(answer=lambda prompt: next(answers)).url).ask("Hello.", 4)
    assert reply.text == "Fine." and reply.seconds < 1


def test_a_dropped_connection_is_an_error_and_an_endless_reply_a_timeout(serve):
    dropped = connect(serve(answer=lambda prompt: 1 / 0).url).ask("Hello.", 4)
    assert (dropped.failure, dropped.status) == ("error", None) and dropped.error
    endless = serve(answer=lambda prompt: {"raw": itertools.repeat(b" "), "gap_s": 0.02})
    assert connect(endless.url, timeout_s=0.5).ask("Hello.", 4).failure == "timeout"


def test_usage_with_only_cached_tokens_shows_no_truncation():
    assert Reply("Fine.", cached_tokens=16).unless_truncated(1000).failure is None


def test_a_flaw_in_a_calls_arguments_is_found_behind_its_escapes():
    def kind(arguments, **options):
        calls = [{"function": {"arguments": text}} for text in ("{}", arguments)]
        flaw = flaw_in_arguments(calls, "Book a room.", **options)
        return flaw and flaw.kind

    assert kind('{"city": "Oslo"}') is None
    assert kind('{"city": "Os\\ufffdlo"}') == form.BROKEN
    assert kind('{"city": "</tool_call>"}') == form.MARKUP
    assert kind('{"city": "</tool_call>"}', ignore_markup=True) is None
