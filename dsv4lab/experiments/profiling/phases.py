"""The requests that the profiler watches: one cold prefill, and some steps of decoding."""

import asyncio
import itertools
import time
from statistics import median

import aiohttp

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
    decode = _Decode(lab, prompt)
    try:
        step_s = stream.run(decode.run)
    except (aiohttp.ClientError, OSError) as error:
        return Reply(failure="error", error=str(error) or type(error).__name__).record()
    return Reply(status=200).record("done") | {"unprofiled_step_s": step_s}


class _Decode:
    def __init__(self, lab: Lab, prompt: str) -> None:
        settings = ProfilingSettings.of(lab.profile)
        style = NeedleSettings.of(lab.profile).style
        self.endpoint = lab.endpoint
        self.url = self.endpoint.url + stream.PATHS[style]
        options = {"max_tokens": _output_tokens(lab), "ignore_eos": True, "temperature": 1}
        self.payload = stream.encode(self.endpoint, prompt, style, **options)
        self.num_steps = settings.decode_steps
        self.arrivals: list[list[float]] = [[] for _ in range(settings.streams)]  # of each chunk

    async def run(self) -> float:
        """Returns the seconds of one step with no profiler."""
        async with stream.session(self.endpoint) as client:
            readers = [asyncio.create_task(self._read(client, times)) for times in self.arrivals]
            try:
                await self._steps(readers)
                step_s = await self._steps(readers)
                await asyncio.to_thread(_switch, self.endpoint, "start_profile")
                try:
                    await self._steps(readers)
                finally:
                    await asyncio.to_thread(_switch, self.endpoint, "stop_profile")
                return step_s
            finally:
                for reader in readers:
                    reader.cancel()
                await asyncio.gather(*readers, return_exceptions=True)

    async def _read(self, client: aiohttp.ClientSession, times: list[float]) -> None:
        headers = {"Content-Type": "application/json"}
        request = client.post(self.url, data=self.payload, headers=headers, raise_for_status=True)
        async with request as reply:
            async for line in reply.content:
                if line.startswith(b"data:"):
                    times.append(time.perf_counter())

    async def _steps(self, readers: list[asyncio.Task[None]]) -> float:
        """Wait until every stream has made the steps, and return the median seconds of one."""
        goals = [(times, len(times) + self.num_steps) for times in self.arrivals]
        while any(len(times) < goal for times, goal in goals):
            for reader in readers:
                if reader.done():
                    raise reader.exception() or aiohttp.ClientError("a stream ended too early")
            await asyncio.sleep(0.001)
        latest = self.arrivals[0][-self.num_steps :]
        return median(after - before for before, after in itertools.pairwise(latest))
