"""Streamed replies: how they are read and timed, and the figures that come of them."""

import itertools
import json
import statistics
import threading

import pytest
from helpers import wait_for
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab.client import latency, metrics, stream, traffic
from dsv4lab.client.endpoint import connect


def event(delta=None, finish=None, **more):
    choices = [{"delta": delta or {}, "finish_reason": finish}] if delta or finish else []
    return (
        b"data: " + json.dumps({"choices": choices, **more}, ensure_ascii=False).encode() + b"\n\n"
    )


WORD, END = event({"content": "字"}), event(finish="length") + b"data: [DONE]\n\n"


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


@given(st.floats(0.01, 1000), st.integers(1, 300), st.sampled_from(["poisson", "constant"]))
def test_arrivals_are_in_order_and_have_the_mean_rate(rate, count, kind):
    plan = traffic.arrivals_s(rate, count, kind, 1)
    assert len(plan) == count and plan == sorted(plan) and plan[0] == 0
    assert plan[-1] == pytest.approx((count - 1) / rate)


def test_poisson_gaps_are_exponential():
    gaps = [b - a for a, b in itertools.pairwise(traffic.arrivals_s(10, 20_000, "poisson", 1))]
    assert statistics.stdev(gaps) == pytest.approx(0.1, rel=0.03)
    assert statistics.median(gaps) == pytest.approx(0.0693, rel=0.03)


def test_goodput_follows_vllms_definition():
    def request(ttft_s, last_token_s, tokens, outcome="pass"):
        times = {"sent_s": 0, "seconds": 10, "ttft_s": ttft_s, "last_token_s": last_token_s}
        return times | {"completion_tokens": tokens, "outcome": outcome}

    good = [request(0.5, 1.5, 5), request(0.1, 0.1, 1)]  # on both limits; one token has no TPOT
    bad = [request(0.6, 0.7, 5), request(0.1, 2, 5), request(None, None, None, "error")]
    found = latency.goodput(good + bad, {"ttft": 500, "tpot": 250})
    assert (found["request_goodput"], found["good_share"]) == (0.2, 0.4)
    assert latency.goodput(good + bad, {"e2el": 1000})["good_share"] == 0.4


def test_other_work_sees_the_chunks_of_replies_that_have_not_ended(serve):
    over = threading.Event()

    def unending():
        yield WORD * 3
        over.wait(240)

    def work(captures):
        wait_for(lambda: all(len(captured.chunk_times()) == 3 for captured in captures))
        return [captured.ended for captured in captures], captures

    endpoint = connect(serve(answer=lambda prompt: {"raw": unending()}).url)
    payloads = [stream.encode(endpoint, "Hello.", "chat", max_tokens=9)] * 4
    ended_meanwhile, captures = stream.send_while(endpoint, payloads, "chat", work)
    over.set()
    assert not any(ended_meanwhile) and all(captured.ended for captured in captures)


def test_other_work_can_read_why_a_reply_ended(serve):
    def work(captures):
        wait_for(lambda: captures[0].ended)
        return stream.parse(captures[0])

    endpoint = connect(serve(answer=lambda prompt: {"status": 500}).url)
    payloads = [stream.encode(endpoint, "Hello.", "chat", max_tokens=9)]
    assert stream.send_while(endpoint, payloads, "chat", work).status == 500
