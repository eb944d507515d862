"""The time of one prefill, in each of the server's three states."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.prefill import failures, timing
from dsv4lab.lab import Lab
from dsv4lab.runs.records import Timing
from dsv4lab.server import launcher
from dsv4lab.verdicts import Check


class State(StrEnum):
    """Tables store these values, so they never change. LABELS has their words."""

    FIRST = "first after a start"  # kernels may still have to be compiled
    WARM = "warm and cold"  # the server is warm, and the prompt is in no cache
    CACHED = "cached"


LABELS = {
    State.FIRST: say("first after a start"),
    State.WARM: say("warm and cold"),
    State.CACHED: say("cached"),
}


class StateRow(failures.Failure, total=False):
    """Either the timings of one state, summed up, or one of its requests that failed."""

    state: str
    asked: int
    prompt_tokens: int | None
    runs: int
    ttft_s: float
    low_95_s: float | None
    high_95_s: float | None
    confirmed: Literal["yes", "no", "not reported"]  # that the cache was used just when it should
    prefill_tok_s: float | None


def time_each(lab: Lab) -> list[StateRow]:
    """Time a prompt of `load.prefill_tokens` in each state."""
    settings = LoadSettings.of(lab.profile)
    tokens = settings.prefill_tokens
    if not tokens:
        return []
    restart = settings.restart_for_prefill and launcher.of(lab.profile).starts_server
    lab = lab.target(fresh=restart)
    warm_up = timing.cold(lab, {"target_tokens": tokens, "restarted": restart}, kind="warmup")
    pairs = [timing.cold_then_cached(lab, tokens, n) for n in range(settings.prefill_repeats)]
    return [
        *_rows(State.FIRST, [warm_up] if restart else _warm_ups_of_the_launch(lab)[-1:]),
        *_rows(State.WARM, pairs),
        *_rows(State.CACHED, [pair["again"] for pair in pairs]),
    ]


def _warm_ups_of_the_launch(lab: Lab) -> list[Timing]:
    """The warm-up gate's requests to servers that the stage `launch` started itself."""
    records = lab.run.records
    starts = {launch["start"] for launch in records.of("launch") if launch["stage"] == "launch"}
    warm_ups = [record for record in records.of("warmup") if record["stage"] == "launch"]
    return [record for record in warm_ups if record["start"] in starts]


def _rows(state: State, planned: Sequence[Timing | None]) -> list[StateRow]:
    """A row for each request that failed, and one that sums up the others. None was not sent."""
    head = StateRow(state=state.value, asked=len(planned))
    sent = [record for record in planned if record]
    rows: list[StateRow] = [
        {**head, **failures.error_columns(record)} for record in sent if record["error"]
    ]
    timed = [record for record in sent if record["ttft_s"] and not record["error"]]
    if timed:
        rows.append({**head, **_sum_up(state, timed)})
    return rows


def _sum_up(state: State, timed: list[Timing]) -> StateRow:
    block = stats.Block([record["ttft_s"] for record in timed if record["ttft_s"]])
    low_s, high_s = block.interval_s()
    prompt_tokens = timed[0]["prompt_tokens"]
    row = StateRow(
        prompt_tokens=prompt_tokens,
        runs=block.runs,
        ttft_s=block.typical_s,
        low_95_s=low_s,
        high_95_s=high_s,
        confirmed="not reported",
        prefill_tok_s=None,
    )
    should_hit = state == State.CACHED
    if hits := {hit_cache(record) for record in timed} - {None}:
        row["confirmed"] = "yes" if hits == {should_hit} else "no"
    if prompt_tokens and not should_hit:
        row["prefill_tok_s"] = prompt_tokens / block.typical_s
    if flaws := [record["flaw"] for record in timed if record.get("flaw")]:
        row["flaw"] = flaws[0]
    return row


def conclude(rows: list[StateRow]) -> Conclusion:
    """Judge the rows of one state."""
    state = State(rows[0]["state"])
    num_asked = rows[0]["asked"]
    name = say("the prefill ({state})", state=LABELS[state])
    lines = failures.describe(name, rows, num_asked)
    fault = failures.show_a_fault(rows)
    missing = failures.REFUSED if any(row.get("error") for row in rows) else ""

    timed = next((row for row in rows if not row.get("error")), None)
    if not timed:
        return Conclusion(lines, checks=[Check(name, num_asked, 0, fault, missing)])
    if state == State.CACHED and timed["confirmed"] != "yes" and not (fault or missing):
        why = say("The server does not report a cache hit for each repeated prompt.")
        return Conclusion([], checks=[Check.not_offered(name, why)])
    if state != State.CACHED and timed["confirmed"] == "no":
        missing = say("The prefix cache served a part of the prompt. Raise load.prefill_tokens.")
    else:
        lines.append(
            say(
                "Prefill of {tokens} tokens, {state}: {seconds:.2f} s.",
                tokens=str(timed["prompt_tokens"]),
                state=LABELS[state],
                seconds=timed["ttft_s"],
            )
        )
    return Conclusion(lines, checks=[Check(name, num_asked, timed["runs"], fault, missing)])
