"""The client, against servers that are healthy and differ from an ordinary vLLM."""

import pytest
from fake_model import FakeModel, ModelHandler
from helpers import lab_on
from servers import HEALTHY, OPENAI_FIELDS

from dsv4lab.client import dialect, stream
from dsv4lab.client.endpoint import connect
from dsv4lab.experiments.needle.asking import ask_planned

QUESTION = "What is 17 x 23?"


def ask(endpoint, streamed, prompt=QUESTION, max_tokens=16, **more):
    if streamed:
        return stream.ask(endpoint, [prompt], "chat", max_tokens=max_tokens, **more)[0]
    return endpoint.ask(prompt, max_tokens, **more)


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
@pytest.mark.parametrize("name", HEALTHY)
def test_every_healthy_server_answers_and_is_then_asked_rightly_at_once(serve, name, streamed):
    server = serve(HEALTHY[name].make)
    endpoint = connect(server.url)
    assert ask(endpoint, streamed).text == "391"
    server.requests.clear()
    assert ask(endpoint, streamed).text == "391" and len(server.requests) == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_needles_are_found_with_the_default_settings(serve, name):
    trials = ask_planned(lab_on(serve(HEALTHY[name].make), "needle.lengths=512"))
    assert [trial["outcome"] for trial in trials] == ["pass"] * 3
    assert not any(trial["cached_tokens"] for trial in trials)


@both_ways
def test_an_ordinary_server_gets_one_request_with_nothing_added(serve, streamed):
    server = serve(FakeModel)
    endpoint = connect(server.url)
    ask(endpoint, streamed)
    ask(endpoint, streamed, "Write a story.")
    wanted = {"model": "fake", "max_tokens": 16, "temperature": 0}
    wanted["messages"] = [{"role": "user", "content": QUESTION}]
    wanted["chat_template_kwargs"] = {"thinking": False}
    if streamed:
        wanted |= {"stream": True, "stream_options": {"include_usage": True}}
    assert server.requests[0][1] == wanted and len(server.requests) == 2
    assert endpoint.dialect.notes == []


@both_ways
def test_deepseeks_api_is_told_in_its_own_way_and_so_answers_greedily(serve, streamed):
    server = serve(HEALTHY["DeepSeek's hosted API"].make)
    endpoint = connect(server.url)
    first, second = (ask(endpoint, streamed, "Write a story.", 200) for _ in range(2))
    assert first.text == second.text and not first.reasoning
    assert endpoint.dialect.notes == [dialect.SWITCHED]
    assert endpoint.ask(QUESTION, 200, chat_template_kwargs={"thinking": True}).reasoning


def test_the_room_to_think_shrinks_to_fit_the_limit(serve, capsys):
    endpoint = connect(serve(HEALTHY["always thinks, no parser"].make, limit=700).url)
    assert endpoint.ask(QUESTION, 16).text == "391"
    assert capsys.readouterr().out == f"{dialect.THINKS}\n"


def test_one_stray_end_of_thinking_is_kept_and_teaches_nothing(serve):
    def leaks(asked):
        if "story" in asked.prompt:
            asked.said.insert(3, "</think>")

    server = serve(FakeModel, leaks)
    endpoint = connect(server.url)
    assert endpoint.ask("Write a story.", 16).reasoning and server.faults_shown == 1
    assert endpoint.dialect.notes == [] and not endpoint.dialect.thinks_anyway


@pytest.mark.parametrize("refusal", [FakeModel.refusal, "Invalid request"])
def test_only_the_fields_that_are_refused_and_optional_are_left_out(serve, refusal):
    server = serve(FakeModel, known_fields=OPENAI_FIELDS, refusal=refusal)
    endpoint = connect(server.url)
    assert ask(endpoint, True, optional={"cache_salt": "a", "seed": 1}).text == "391"
    assert endpoint.dialect.refused == {"cache_salt", "chat_template_kwargs"}
    assert {"seed", "stream_options"} <= server.requests[-1][1].keys()
    for own in ({"cache_salt": "a"}, {"chat_template_kwargs": {"mine": 1}}):
        assert endpoint.ask(QUESTION, 16, extra_body=own).status == 400


def test_a_users_template_arguments_are_sent_beside_ours(serve):
    server = serve(FakeModel)
    connect(server.url).ask(QUESTION, 16, extra_body={"chat_template_kwargs": {"mine": 1}})
    assert server.requests[0][1]["chat_template_kwargs"] == {"thinking": False, "mine": 1}


def test_a_prompt_that_is_too_long_is_sent_once(serve):
    server = serve(FakeModel, limit=20)
    assert connect(server.url).ask(QUESTION, 16).status == 400 and len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "is_remembered"),
    [(404, True), (405, True), (501, True), (403, False), (429, False), (502, False)],
)
def test_only_a_route_that_does_not_exist_is_never_asked_again(
    serve, monkeypatch, status, is_remembered
):
    server = serve(FakeModel, tokenize=False, tokenize_status=status, started=1.0)
    endpoint = connect(server.url)
    with monkeypatch.context() as patch:
        patch.setattr(ModelHandler, "do_GET", lambda handler: handler.reply(status, {}))
        assert (endpoint.count("a b", "completion"), endpoint.metrics()) == (2, "")
    server.tokenize = True
    assert endpoint.count("a b c", "completion") == 3
    assert len(server.requests) == 1 + is_remembered
    assert bool(endpoint.metrics()) != is_remembered
