import itertools
import json
import subprocess
import sys

import pytest
from fake_model import FakeModel
from helpers import ROOT, cli, cli_json, lab_on
from hypothesis import given
from hypothesis import strategies as st
from servers import HEALTHY

from dsv4lab.client import latency, metrics, stream
from dsv4lab.experiments import load, prefill, rates, sweep
from dsv4lab.experiments.sweep import analysis, design
from dsv4lab.frames import to_rows
from dsv4lab.report import published
from dsv4lab.runs.results import Results
from dsv4lab.verdicts import decide


def event(delta=None, finish=None, **more):
    choices = [{"delta": delta or {}, "finish_reason": finish}] if delta or finish else []
    return (
        b"data: " + json.dumps({"choices": choices, **more}, ensure_ascii=False).encode() + b"\n\n"
    )


WORD, END = event({"content": "字"}), event(finish="length") + b"data: [DONE]\n\n"
ERROR = b'data: {"error": {"message": "the engine died"}}\n\ndata: [DONE]\n\n'


def parsed(*pieces):
    times = [float(n) for n in range(1, len(pieces) + 1)]
    return stream.parse(stream.Capture(0, 0, times[-1], 200, times, list(pieces)))


@pytest.mark.parametrize(
    "first",
    [
        {"content": "a"},
        {"reasoning": "a"},
        {"reasoning_content": "a"},
        {"tool_calls": [{"index": 0}]},
    ],
)
def test_the_clock_stops_at_the_first_text_and_not_at_the_role(first):
    assert parsed(event({"role": "assistant", "content": ""}), event(first), END).ttft_s == 2


@given(st.lists(st.integers(0, 300), max_size=8))
def test_a_stream_reads_the_same_wherever_the_network_splits_it(cuts):
    whole = (WORD * 3 + END).replace(b"\n", b"\r\n")
    reply = parsed(*(whole[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])))
    assert (reply.text, reply.failure) == ("字字字", None)


def test_the_summary_follows_vllms_definitions():
    def request(sent, outcome="pass", **more):
        timed = {"ttft_s": 1.0, "last_token_s": 3.0, "seconds": 3.0, "gaps_ms": [1000, 1000]}
        counts = {"completion_tokens": 9, "prompt_tokens": 5, "http_status": 200, "error": None}
        return {"sent_s": sent, "outcome": outcome, **timed, **counts, **more}

    summary = latency.summarise([request(0), request(2.5), request(7, "error", error="cut")])
    expected = {"completed": 2, "failed": 1, "duration": 10, "output_throughput": 1.8}
    expected |= {"mean_tpot_ms": 250, "mean_itl_ms": 1000, "peak_streams": 2, "peak_decoding": 1}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_the_command_reaches_every_stream_and_counts_tokens_from_usage(tmp_path):
    argv = [
        sys.executable,
        ROOT / "scripts" / "clock_server.py",
        "--port",
        "0",
        "--ttft-ms",
        "3000",
        "--tokens-per-chunk",
        "4",
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as clock:
        shape = ("--streams", 150, "--requests", 150, "--output-tokens", 32)
        try:
            status, answer = cli_json("bench", "--url", clock.stdout.readline().split()[-1], *shape)
        finally:
            clock.terminate()
    assert (status, answer["completed"], answer["peak_streams"]) == (0, 150, 150)
    assert answer["total_output_tokens"] == 150 * 32 and answer["mean_ttft_ms"] >= 2990
    assert next(tmp_path.glob("outputs/runs/*/records.jsonl")).read_text().count('"stream"') == 150


def test_an_error_in_a_200_stream_a_cut_stream_and_an_endless_one_are_failures(serve):
    replies = iter(
        [
            [WORD, END],
            [WORD, ERROR],
            [WORD, WORD],
            itertools.repeat(WORD * 5000),
            itertools.repeat(b""),
        ]
    )
    server = serve(answer=lambda prompt: {"raw": next(replies), "gap_s": 0.001})
    status, answer = cli_json(
        "bench", "--url", server.url, "--streams", 1, "--requests", 5, "--timeout", 3
    )
    assert (status, answer["completed"], answer["failed"]) == (1, 1, 4)
    for cause, error in zip(
        ("engine died", "no finish reason", "over the limit", "no end"),
        answer["errors"],
        strict=True,
    ):
        assert cause in error
    prompts = [body["messages"][0]["content"] for _, body in server.requests]
    assert len({prompt[:9] for prompt in prompts}) == 5 and len(prompts[0].split()) > 400
    assert server.requests[0][1]["chat_template_kwargs"] == {"thinking": False}


def test_the_load_client_stays_small_by_importing_no_frames_or_plots(serve, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = cli("bench", "--url", serve().url, "--streams", 1, "--output-tokens", 4)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "aiohttp" in imported
    assert not imported & {"pandas", "matplotlib", "scipy"}


def test_a_server_that_refuses_ignore_eos_is_asked_without_it(serve):
    server = serve(
        answer=lambda _: (
            {"status": 422, "content": "ignore_eos?"}
            if "ignore_eos" in server.requests[-1][1]
            else "word"
        )
    )
    level = load.level(lab_on(server, "load.ignore_eos=true"), 1, requests=3)
    assert (level["completed"], len(server.requests)) == (3, 4 + 3)
    assert (
        load.conclude([level])
        .warnings[-1]
        .endswith("The average reply ended after 1 of 256 tokens.")
    )


def test_thin_headroom_is_warned_of(serve):
    lab = lab_on(serve(), "load.output_tokens=1")
    lab.backend.gpu_memory = lambda: [(10**9, 205 * 10**9), (204_700_000_000, 205 * 10**9)]
    level = load.level(lab, 1, requests=1)
    assert "headroom fell to 300.0 MB" in " ".join(load.conclude([level]).warnings)


@pytest.mark.parametrize(
    ("figures", "reason"),
    [
        ({}, None),
        ({"duration": 5, "client_cpu_share": 0.99}, "could not keep up"),
        ({"duration": 5, "client_lag_ms": 60, "median_ttft_ms": 100}, "could not keep up"),
        ({"duration": 5, "client_lag_ms": 60, "median_ttft_ms": 2000}, None),
        ({"peak_streams": 1}, "At most 1 requests were open"),
        ({"peak_streams": 3, "median_e2el_ms": 5000}, "At most 3 requests were open"),
        ({"max_concurrency": 64}, "Only 8 requests were sent"),
        ({"cached_requests": 8}, "prefix cache served"),
    ],
)
def test_a_level_whose_load_did_not_hold_is_not_judged_and_is_not_the_best(serve, figures, reason):
    lab = lab_on(serve(), stage="load")
    calm = {"client_cpu_share": 0.1, "client_lag_ms": 1}
    slow = load.level(lab, 1) | calm | {"output_throughput": 1}
    level = load.level(lab, 4) | calm | {"peak_streams": 4} | figures
    conclusion = load.conclude([slow, level])
    assert (
        conclusion.verdict == decide(load.checks(level)) == ("not judged" if reason else "passed")
    )
    assert conclusion.lines[-1].endswith("at streams = 1.") == bool(reason)
    assert not reason or reason in conclusion.gaps()[0]


@pytest.mark.parametrize(("status", "verdict"), [(500, "failed"), (403, "not judged")])
def test_every_request_of_a_level_is_counted(serve, status, verdict):
    turns = itertools.count()
    server = serve(answer=lambda _: {"status": status} if next(turns) < 3 else "Fine.")
    conclusion = load.conclude([load.level(lab_on(server), 8)])
    assert conclusion.verdict == verdict and conclusion.checks[0].planned == 16
    assert "3 of 16 requests got no answer" in conclusion.headlines[0][1]


def test_a_level_that_was_turned_away_is_measured_again_and_a_sound_one_is_not(serve):
    turns = itertools.count()
    server = serve(answer=lambda _: "Fine." if next(turns) else {"status": 401})
    lab = lab_on(server, stage="load")
    assert [load.level(lab, 1)["completed"] for _ in range(3)] == [1, 2, 2]
    assert len(server.requests) == 4


@pytest.mark.parametrize(("status", "kept"), [(403, [2]), (500, [1, 2])])
def test_a_level_that_was_given_up_stays_only_if_it_has_a_verdict(serve, status, kept):
    turns = itertools.count()
    server = serve(answer=lambda _: "Fine." if next(turns) else {"status": status})
    lab = lab_on(server, "load.streams=1", stage="load")
    load.measure(lab)
    assert list(load.measure(lab.at("load.streams=2")).max_concurrency) == kept


def test_what_the_profile_plans_must_be_concluded(serve):
    plan = "load={streams: [1, 2], rates: 5, prefill_tokens: 512, isolation_tokens: 1K}"
    lab = lab_on(serve(), plan, stage="load")
    assert load.conclude([load.level(lab, 1)], lab.profile).verdict == "not judged"
    assert rates.conclude([], lab.profile).verdict == "not judged"
    assert prefill.conclude(prefill.by_state(lab), [], [], lab.profile).verdict == "not judged"
    plain = lab_on(serve()).profile
    parts = load.conclude([], plain) + rates.conclude([], plain)
    assert (parts + prefill.conclude([], [], [], plain)).checks == []


@pytest.mark.slow
def test_a_healthy_server_passes_on_every_seed_with_its_checks_made(serve):
    server = serve(FakeModel)
    lab = lab_on(server, "load.output_tokens=32")
    for seed in range(100):
        server.rng.seed(seed)
        server.ends_after = 8 + seed % 32
        level = load.level(lab, 8, repeat=seed)
        level |= {"client_cpu_share": 0, "client_lag_ms": 0}  # these tell of the test's machine
        assert [check.verdict for check in load.checks(level)] == ["passed"] * 3, seed


@pytest.mark.parametrize("name", HEALTHY)
def test_an_unusual_healthy_server_passes_every_part(serve, name):
    plan = "load={streams: 2, rates: 50, duration_s: 0.2, prefill_tokens: 512, prefill_repeats: 1}"
    lab = lab_on(serve(HEALTHY[name].make), plan, "load.output_tokens=64", stage="load")
    found = prefill.conclude(prefill.by_state(lab), [], [], lab.profile)
    found += load.conclude([load.level(lab, 2)]) + rates.conclude(
        [rates.level(lab, 50)], lab.profile
    )
    assert found.verdict == "passed"
    assert all(check.verdict == "passed" for check in found.checks if "cached" not in check.name)


def test_only_our_own_models_need_not_write_prose(serve):
    settings = "model={source: miniature, id: mini-sound, stand_in: true}"
    theirs = lab_on(serve(answer=lambda _: " the" * 40), settings)
    assert load.conclude([load.level(theirs, 2)]).verdict == "failed"
    with theirs.run.editing() as info:
        info["served_by"] = {"model": "mini-sound", "stand_in": True}
    conclusion = load.conclude([load.level(theirs, 1)])
    assert conclusion.verdict == "passed" and "write no prose" in conclusion.gaps()[0]


def test_replies_that_come_in_one_piece_give_no_speed_of_a_stream(serve):
    lab = lab_on(serve(answer=lambda _: "Fine."), stage="load")
    line = load.conclude([load.level(lab, 2)]).lines[0]
    assert "tok/s in all" in line and "tok/s a stream" not in line


def test_a_level_stored_before_replies_were_judged_is_judged_from_its_requests(serve):
    for text, verdict in (("Fine.", "passed"), (" the" * 99, "failed")):
        lab = lab_on(serve(answer=lambda _, text=text: text), stage="load")
        later = ("lost", "turned_away", "overloaded", "bad", "doubtful", "sure", "slips", "flaws")
        older = {key: value for key, value in load.level(lab, 2).items() if key not in later}
        assert decide(load.checks(load.up_to_date(lab, older))) == verdict


def test_metrics_are_changes_summed_over_engines():
    def page(accepted):
        return "".join(
            f'vllm:spec_decode_num_accepted_tokens_total{{engine="{e}",m="a}} b"}} {accepted}\n'
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} 7e3\n'
            f'vllm:spec_decode_num_draft_tokens_total{{engine="{e}"}} {4 * accepted}.0\n'
            f'vllm:kv_cache_usage_perc{{engine="{e}"}} 0.{e}\n'
            for e in (1, 2)
        )

    before, after = metrics.parse(page(10)), metrics.parse(page(30))
    assert (after["spec_decode_num_accepted_tokens"], after["kv_cache_usage_perc"]) == (60, 0.2)
    changed = metrics.changes(before, after)
    assert (changed["draft_acceptance"], changed["preemptions"]) == (0.25, None)


def test_prefill_states_eviction_and_isolation(lab_for):
    settings = ("load.prefill_tokens=512", "load.evict_tokens=1K", "load.isolation_tokens=1K")
    lab = lab_for(
        *settings,
        "load.restart_for_prefill=true",
        "engine.env.FAKE_DELAY_S=0.4",
        "load.prefill_repeats=1",
    )
    rows = [to_rows(part(lab)) for part in (prefill.by_state, prefill.eviction, prefill.isolation)]
    assert [(row["state"], row["confirmed"]) for row in rows[0]] == [
        ("first after a start", "yes"),
        ("warm and cold", "yes"),
        ("cached", "yes"),
    ]
    assert len(lab.run.records.of("evict")) == 2 and rows[2][0]["ttft_s"] >= 0.4
    assert prefill.conclude(*rows, lab.profile).gaps() == [
        "Not judged: recall after eviction. The prefix was not evicted. Raise load.evict_tokens."
    ]


def forgetful(serve, fault=lambda asked: None):
    """A server whose cache holds only the last prompt."""

    def evict(asked):
        server.seen = {asked.prompt}
        fault(asked)

    server = serve(FakeModel, evict)
    server.patience_s = 0
    return server


def evicted(server):
    lab = lab_on(server, "load={prefill_tokens: 512, evict_tokens: 1K}", stage="load")
    return prefill.conclude([], prefill.eviction(lab), [])


def test_recall_after_an_eviction_is_judged_only_if_all_of_it_happened(serve):
    def lost(asked):
        asked.status = 500 if asked.body["max_tokens"] == 1 else 200

    def missed(asked):
        asked.said = ["No", " idea"]

    turns = itertools.count()
    assert evicted(forgetful(serve)).verdict == "passed"
    assert evicted(forgetful(serve, lambda a: next(turns) and missed(a))).verdict == "failed"
    assert evicted(forgetful(serve, missed)).verdict == "not judged"
    conclusion = evicted(forgetful(serve, lost))
    assert conclusion.verdict == "failed" and "2 of 4 requests" in conclusion.lines[1]
    silent = forgetful(serve)
    silent.reports_cache = False
    assert "reports no cache hits" in evicted(silent).gaps()[0]


@pytest.mark.parametrize(
    ("cached", "verdicts"), [(True, ["not judged", "passed"]), (False, ["passed", "skipped"])]
)
def test_a_prefill_counts_only_in_the_state_that_the_server_confirms(serve, cached, verdicts):
    server = serve(FakeModel, lambda asked: setattr(asked, "cached", cached))
    lab = lab_on(server, "load={prefill_tokens: 512, prefill_repeats: 1}", stage="load")
    conclusion = prefill.conclude(prefill.by_state(lab), [], [])
    assert [check.verdict for check in conclusion.checks] == verdicts and len(conclusion.lines) == 1


def test_a_short_request_that_met_no_long_one_is_not_judged():
    row = {"target_tokens": 512, "alone_ttft_s": 0.1, "ttft_s": None, "long_ttft_s": 0.1}
    assert prefill.conclude([], [], [row, row | {"ttft_s": 1}]).verdict == "not judged"
    assert prefill.conclude([], [], [row | {"ttft_s": 1}]).verdict == "passed"


@pytest.mark.parametrize(("status", "verdict"), [(500, "failed"), (400, "not judged")])
def test_a_prefill_with_no_answer_is_shown_and_does_not_pass(serve, status, verdict):
    server = serve(answer=lambda text: {"status": status} if len(text) > 900 else "Paris")
    lab = lab_on(server, "load.prefill_tokens=512", "load.prefill_repeats=2", stage="load")
    rows = prefill.by_state(lab)
    found = prefill.conclude(rows, [], [])
    assert list(rows.state) == ["warm and cold"] * 2 and found.verdict == verdict
    assert "2 of 2 requests got no usable answer" in found.lines[0]


def test_a_sweep_can_time_isolation(lab_for):
    swept = (
        "key=long-prefill-token-threshold",
        "values=0,64",
        "timing=isolation",
        "timing_lengths=512",
        "timing_repeats=1",
    )
    lab = lab_for(*(f"topk_sweep.{each}" for each in swept), "engine.env.FAKE_DELAY_S=0.4")
    (line,) = analysis.conclude(sweep.run(lab, design.arms(lab))).lines
    assert line.startswith("TTFT behind a prefill of 512") and "effective prefill" not in line


def test_the_published_levels_go_through_the_same_analysis():
    lines = Results(published.run("mi300x"), "load").read()["conclusion"]["lines"]
    assert "830.2 tok/s, with streams = 64" in lines[-1]["text"]


def test_a_reply_with_no_token_adds_none(serve):
    empty = [event(finish="stop", usage={"completion_tokens": 0})]
    level = load.level(lab_on(serve(answer=lambda _: {"raw": empty})), 1)
    assert (level["failed"], level["total_output_tokens"]) == (2, 0)
