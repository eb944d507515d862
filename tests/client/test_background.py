"""Background load says whether it held."""

import threading

import pytest
from helpers import wait_for
from servers import HEALTHY

from dsv4lab.client import background, logprobs, traffic
from dsv4lab.client.endpoint import connect
from dsv4lab.errors import BadInput

MEASURED = "The measured request."
TOKEN = b'data: {"choices": [{"delta": {"content": "A"}}]}\n\n'


def others_get(said):
    return lambda prompt: "Fine." if prompt == MEASURED else said()


def asked_among(server, streams):
    return logprobs.ask(connect(server.url), MEASURED, 4, "salt", streams)


def test_load_holds_every_time_on_a_server_that_answers_at_once(serve):
    server = serve()
    assert all(asked_among(server, streams)["load_held"] for streams in (2, 4, 4, 4, 32))
    assert "load_held" not in asked_among(server, 1)


def test_load_holds_on_a_server_so_slow_that_no_other_reply_ends(serve):
    over = threading.Event()

    def slowly():
        yield TOKEN
        over.wait(240)

    record = asked_among(serve(answer=others_get(lambda: {"raw": slowly()})), 4)
    over.set()
    assert record["load_held"]


@pytest.mark.parametrize(
    "refusal",
    [{"status": 429}, {"status": 429, "headers": {"Retry-After": "20"}}, {"status": 500}],
)
def test_load_that_is_refused_did_not_hold(serve, refusal):
    record = asked_among(serve(answer=others_get(lambda: refusal)), 4)
    assert (record["outcome"], record["load_held"]) == ("done", False)


@pytest.mark.parametrize("name", ["refuses unknown fields", "refuses fields without naming them"])
def test_load_holds_on_a_server_that_refuses_a_field(serve, name):
    endpoint = connect(serve(HEALTHY[name].make, 0).url)
    with background.load(endpoint, logprobs.OTHER_TRAFFIC, 4) as load:
        assert load.held_since(load.ready())


def test_streams_that_die_break_the_load_until_they_are_answered_again(serve):
    said = ["Fine."]
    server = serve(answer=others_get(lambda: said[-1]))
    with background.load(connect(server.url), logprobs.OTHER_TRAFFIC, 3) as load:
        began = load.ready()
        assert load.held_since(began)
        said.append({"raw": [TOKEN]})
        wait_for(lambda: not load.held_since(began))
        said.append("Fine.")
        wait_for(lambda: load.held_since(load.ready()))
        assert not load.held_since(began)


def test_an_error_in_starting_the_load_reaches_the_caller(serve, monkeypatch):
    monkeypatch.setattr(traffic.resource, "getrlimit", lambda kind: (100, 100))
    with pytest.raises(BadInput, match="open files"):
        asked_among(serve(), 4)
