"""Every faulty server against every stage and command that asks a server.

A pair is judged by what happened: if the fault changed a reply, the exit status must not be 0.
A new fault joins through `servers.FAULTY`, a new stage through its `Experiment`, and a new command
through its `--url`. Each runs in this process, and draws no figure.
"""

import itertools
import json
import math
import pickle
from dataclasses import replace

import pytest
import typer
from fake_model import FakeModel
from servers import FAULTY

from dsv4lab import cli, experiments, profile
from dsv4lab.client.background import Background
from dsv4lab.client.endpoint import connect
from dsv4lab.client.traffic import Traffic
from dsv4lab.errors import LabError
from dsv4lab.experiments import rates
from dsv4lab.experiments.load import judging
from dsv4lab.lab import Lab
from dsv4lab.server.lifecycle import Server

pytestmark = pytest.mark.slow
# Small, and large enough to meet the faults.
SETTINGS = {
    "needle": {"lengths": [512, 3000], "depths": [0], "compare_cached": True},
    "audit": {"lengths": [3000], "streams": 8, "output_tokens": 900, "samples": 32},
    "accuracy": {"lengths": [1024]},
    "tool_calls": {"suites": ["two_turn"]},
    "load": {"streams": [8], "rounds": 1, "output_tokens": 48, "prefill_tokens": 256},
    "topk_sweep": {"values": [512], "lengths": [3000], "depths": [0]},
    "tuning": {"keys": {"max-num-seqs": [2]}, "rounds": 1, "lengths": [3000]},
}
SETTINGS = {name: SETTINGS[name] for name in SETTINGS if name in experiments.every()}
QUICK_SEARCH = ["--goodput", "ttft:60000", "--rate", "50", "--duration", "0.2"]
OPTIONS = {
    "needle": [["--lengths", "512,3000", "--depths", "0", "--compare-cached"]],
    "audit": [["--lengths", "3000", "--streams", "8", "--output-tokens", "900", "--samples", "32"]],
    "bench": [
        ["--output-tokens", "48"],
        ["--output-tokens", "48", "--rate", "50", "--requests", "10"],
        ["--output-tokens", "48", "--search", *QUICK_SEARCH],
    ],
}
# These judge something else: a model of their own, a provoked failure, a trace, a tuner's table.
ELSEWHERE = ("canary", "negative_cases", "profiling", "gemms")


def commands():
    every = typer.main.get_command(cli.whole_app()).commands
    for name, command in every.items():
        if any(option.name == "url" and option.required for option in command.params):
            for options in OPTIONS.get(name, [[]]):
                yield pytest.param((name, *options), id=" ".join(["dsv4lab", name, *options[2:3]]))


def stages():
    for name, stage in experiments.every("template").items():
        asks_a_server = name not in (*ELSEWHERE, experiments.REPORT) and not stage.prepares
        if asks_a_server and not stage.missing():
            yield pytest.param(stage, id=name)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(Lab, "figure", lambda *arguments: None)
    monkeypatch.setattr(judging, "SUSTAINED_S", math.inf)  # the server shares this process's core
    monkeypatch.setattr(rates, "MOST_LEVELS", 2)


@pytest.fixture
def run_against(toy, monkeypatch):
    """A function that gives the exit status of a command or a stage's notebook on a server."""
    starts = itertools.count()

    def restarted(server):
        server.seen.clear()
        server.prefilled = server.written = 0
        return replace(connect(server.url), start=f"start {next(starts)}")

    def notebook(stage, server):
        settings = SETTINGS | {"engine": {"kind": "external", "url": server.url}}
        if stage.skip_reason(profile.load(toy, settings), named=True):
            settings = SETTINGS  # it restarts a server of ours, for which this one stands in
            monkeypatch.setattr(Server, "_connect", lambda _: restarted(server))
        names = {}
        for cell in json.loads(stage.source().read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
            if "parameters" in cell["metadata"].get("tags", ()):
                names.update(profile=str(toy), run="new", settings=settings, keep_server=False)

    def run(way, server):
        try:
            if isinstance(way, tuple):
                return cli.whole_app()([*way, "--url", server.url], standalone_mode=False) or 0
            notebook(way, server)
        except LabError as error:
            return error.exit_status
        return 0

    return run


@pytest.fixture(autouse=True)
def marked_background(monkeypatch):
    def payload(self, text):
        body = json.loads(Traffic._payload(self, text))
        return json.dumps(body | {"user": "background"}).encode()

    monkeypatch.setattr(Background, "_payload", payload)


def can_show(faulty, asked):
    """Whether a client could tell this fault from the reply to this request."""
    if asked.body.get("user") == "background":  # it only keeps the server busy, and is thrown away
        return False
    return faulty.check != "decode" or bool(asked.body.get("logprobs"))


def spoils(faulty, fault, asked):
    right = asked.visible()
    fault(asked)
    return can_show(faulty, asked) and asked.visible() != right


def watched(faulty, needs_company):
    """The faulty server, which lists the replies that it has spoilt."""
    server = faulty.make()
    if not needs_company:
        server.patience_s = 0
    fault, server.spoilt = server.fault, []
    server.fault = lambda asked: spoils(faulty, fault, asked) and server.spoilt.append(asked)
    return server


@pytest.mark.parametrize("way", [*stages(), *commands()])
def test_nothing_passes_a_server_whose_fault_it_met(way, serve, run_against):
    requests = []
    healthy = serve(FakeModel, lambda asked: requests.append(pickle.dumps(asked)))
    assert run_against(way, healthy) == 0
    statuses = {}
    for name, faulty in FAULTY.items():
        fault = faulty.fault()
        if any(spoils(faulty, fault, pickle.loads(asked)) for asked in requests):
            alone = (replace(pickle.loads(asked), others=[]) for asked in requests)
            needs_company = not any(spoils(faulty, fault, asked) for asked in alone)
            server = serve(watched, faulty, needs_company)
            status = run_against(way, server)
            if server.spoilt:
                statuses[name] = status
    print(f"Faults met: {len(statuses)}")
    assert "every reply loops" in statuses or not requests
    assert {name: status for name, status in statuses.items() if status not in (1, 3)} == {}
