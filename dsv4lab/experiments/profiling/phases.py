"""The requests that the profiler watches: one cold prefill, and some steps of decoding."""

import itertools
import time
from statistics import median

from dsv4lab.base.files import Json
from dsv4lab.client import stream
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.errors import Failed
from dsv4lab.experiments import needle, prefill
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.lab import Lab

MOST_TOKENS_A_STEP = 8  # with speculation
SPARE_TOKENS = 256  # that a decode may write while the profiler starts and stops


def prompt_tokens(lab: Lab) -> int:
    """`profiling.tokens`, or as many as leave room for the decode."""
    return needle.fitting(lab, ProfilingSettings.of(lab.profile).tokens, _output_tokens(lab))


def _output_tokens(lab: Lab) -> int:
    wanted = 3 * ProfilingSettings.of(lab.profile).decode_steps * MOST_TOKENS_A_STEP + SPARE_TOKENS
    limit = lab.backend.max_model_len
    return min(wanted, limit // 2) if limit else wanted


def _switch(endpoint: Endpoint, route: str) -> None:
    """Start or stop the profiler. Stopping returns when the trace is written."""
    import httpx2

    try:
        endpoint.http.post(f"{endpoint.url}/{route}", timeout=endpoint.timeout_s).raise_for_status()
    except httpx2.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise Failed(f"The server's /{route} failed: {cause}. Its log may say why.") from None


def profile_prefill(lab: Lab, prompt: str) -> Json:
    """Time one prefill with no profiler, and then profile another."""
    endpoint = lab.endpoint
    question = {"target_tokens": prompt_tokens(lab), "unprofiled": endpoint.start}
    unprofiled_s = prefill.cold(lab, question, kind="warmup")["ttft_s"]
    _switch(endpoint, "start_profile")
    (reply,) = stream.ask(endpoint, [prompt], NeedleSettings.of(lab.profile).style, max_tokens=1)
    if not reply.failure:
        _switch(endpoint, "stop_profile")
    return reply.record("done") | {"unprofiled_s": unprofiled_s}


def profile_decode(lab: Lab, prompt: str) -> Json:
    """Keep the streams writing: some steps to warm up, as many to time, and as many to profile."""
    settings = ProfilingSettings.of(lab.profile)
    style = NeedleSettings.of(lab.profile).style
    endpoint = lab.endpoint
    options = {"max_tokens": _output_tokens(lab), "ignore_eos": True, "temperature": 1}
    payload = stream.encode(endpoint, prompt, style, **options)

    def time_and_profile(captures: list[stream.Capture]) -> float:
        _wait_for_steps(captures, settings.decode_steps)
        step_s = _wait_for_steps(captures, settings.decode_steps)
        _switch(endpoint, "start_profile")
        try:
            _wait_for_steps(captures, settings.decode_steps)
        finally:
            _switch(endpoint, "stop_profile")
        return step_s

    try:
        step_s = stream.send_while(endpoint, [payload] * settings.streams, style, time_and_profile)
    except _EndedEarly as error:
        return Reply(failure="error", error=str(error)).record()
    return Reply(status=200).record("done") | {"unprofiled_step_s": step_s}


class _EndedEarly(Exception):
    """A reply ended before it had made its steps."""


def _wait_for_steps(captures: list[stream.Capture], num_steps: int) -> float:
    """Wait until every stream has made so many more steps. Returns the median seconds of one."""
    goals = [len(captured.chunk_times()) + num_steps for captured in captures]
    for captured, goal in zip(captures, goals, strict=True):
        while len(captured.chunk_times()) < goal:
            for other in captures:
                if other.ended:
                    raise _EndedEarly(stream.parse(other).problem or "a stream ended too early")
            time.sleep(0.001)
    latest = captures[0].chunk_times()[-num_steps:]
    return median(after - before for before, after in itertools.pairwise(latest))
