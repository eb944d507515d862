"""A server under load: a sweep over the number of streams, and what its levels show."""

import uuid
from collections.abc import Callable, Iterator
from operator import itemgetter
from statistics import median
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.client import latency, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Conclusion, Sentence, joined, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load import judging, samples
from dsv4lab.experiments.load.judging import caveats as caveats
from dsv4lab.experiments.load.judging import checks as checks
from dsv4lab.experiments.load.judging import is_broken as is_broken
from dsv4lab.experiments.load.samples import SHAPE as SHAPE
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Hook, Lab
from dsv4lab.profile import Profile
from dsv4lab.report.presentation import PUBLISHED
from dsv4lab.verdicts import NOT_JUDGED, PASSED, decide

WARM_UP_TOKENS = 16
MINIATURES = ("mini-sound", "mini-weak")
COLUMNS = (
    *("completed", "failed", "peak_streams", "peak_decoding"),
    *("output_throughput", "request_goodput", "good_share", "bad_share", "doubtful_share"),
    *("median_decode_tok_s", "median_ttft_ms", "p99_ttft_ms"),
    *("median_tpot_ms", "p99_tpot_ms", "median_itl_ms", "p99_itl_ms"),
)
LEVELS = (("max_concurrency", "streams"), ("request_rate", "request_rate"))  # a key, and its column
SERVER = ("draft_acceptance", "prefix_hit_rate", "peak_kv_use", "preemptions", "gpu_used_bytes")
CROSS: Json = {"color": display.RED, "markersize": 12, "mew": 2, "zorder": 3}


def _question(lab: Lab, streams: int, repeat: int, requests: int | None = None) -> Json:
    load = LoadSettings.of(lab.profile)
    question = load.model_dump(include=SHAPE)
    question["output_tokens"] = load.output_tokens_at.get(streams, load.output_tokens)
    count = requests or streams * load.rounds
    return {"max_concurrency": streams, "num_prompts": count, "repeat": repeat, **question}


def level(lab: Lab, streams: int, repeat: int = 0, requests: int | None = None) -> Json:
    """Measure one level. Each request is stored as it ends. An interrupted level starts over."""
    return measured(lab, "load", _question(lab, streams, repeat, requests), _line)


def warm_up(lab: Lab, streams: int) -> None:
    """Send one short batch to this start of the server. The first of a size compiles kernels."""
    question = _question(lab, streams, 0, streams) | {"output_tokens": WARM_UP_TOKENS}
    question["warms"] = lab.endpoint.start
    if not lab.stored("warm_load", question):
        measured(lab, "warm_load", question, None)


def measured(
    lab: Lab,
    kind: str,
    question: Json,
    line: Callable[[Json], Sentence] | None,
    plan_s: list[float] | None = None,
    prepare: Hook = None,
) -> Json:
    """The record of a level: of so many streams, or of requests that arrive by `plan_s`."""
    settings = LoadSettings.of(lab.profile).model_copy(
        update={"output_tokens": question["output_tokens"]}
    )
    streams = question.get("max_concurrency", 1)

    def run(endpoint: Endpoint) -> Json:
        head = {"kind": "stream", "batch": uuid.uuid4().hex[:12], "start": endpoint.start}
        finished: list[Json] = []

        def keep(records: list[Json]) -> None:
            if records:
                lab.backend.store(*(head | lab.labels | record for record in records))
                finished.extend(records)

        sent = traffic.Traffic(endpoint, settings, streams, question["num_prompts"], keep, plan_s)
        spoken = _dialect(endpoint)
        with traffic.watching(endpoint, lab.backend.gpu_memory) as seen:
            sent.run()
        summary: Json = latency.summarise(finished) | seen | {"client_cpu_share": sent.cpu_share}
        summary["client_lag_ms"] = 1000 * latency.spread("s", sent.lags_s or [0])["p90_s"]
        summary |= _form(lab, sent.flaws(lab.strength), summary["completed"], settings.temperature)
        summary |= _against_the_plan(finished)
        summary |= latency.goodput(finished, settings.goodput)
        summary["adapted"] = _dialect(endpoint) != spoken
        # If the last request to end failed, the server may be gone.
        last = max(finished, key=lambda r: r["sent_s"] + r["seconds"])
        state = {key: last[key] for key in ("outcome", "error", "http_status")}
        return {"batch": head["batch"], "seconds": summary["duration"], **state, **summary}

    def once() -> Any:
        valid = judging.may_be_reused
        return lab.measure(kind, question, run, line=line, prepare=prepare, valid=valid)

    record = once()
    return up_to_date(lab, once() if record.get("adapted") else record)


def _dialect(endpoint: Endpoint) -> tuple[bool, int]:
    """When this changes, requests were sent twice, and the level is not what it claims to be."""
    return endpoint.dialect.has_switch, len(endpoint.dialect.refused)


def _requests_of(lab: Lab, level: Json) -> list[Json]:
    return [r for r in lab.run.records.of("stream") if r["batch"] == level["batch"]]


def up_to_date(lab: Lab, level: Json) -> Json:
    """A stored level with today's goodput, and with the keys that an older version left out."""
    if "lost" not in level:
        requests = _requests_of(lab, level)
        level = level | latency.failures(requests)
        if "bad" not in level:  # then only the start of each reply is left to judge
            starts = [r["answer"].removesuffix("…") for r in requests if r["outcome"] == "pass"]
            replies = [("", Reply(text=text, finish_reason="length")) for text in starts]
            flaws = traffic.flaws(replies, lab.strength, level["style"], level["ignore_eos"])
            level |= _form(lab, flaws, level["completed"], level["temperature"])
    return with_goodput(lab, level)


def with_goodput(lab: Lab, level: Json) -> Json:
    """A stored level under today's targets. Other targets need no new request."""
    if level.get("targets_ms", {}) == (targets_ms := LoadSettings.of(lab.profile).goodput):
        return level
    return level | latency.goodput(_requests_of(lab, level), targets_ms)


def _against_the_plan(requests: list[Json]) -> Json:
    """How late planned requests were sent, and the median TTFT of their first and last third."""
    if not (planned := sorted((r for r in requests if "late_s" in r), key=itemgetter("sent_s"))):
        return {}
    ttfts_ms = [1000 * r["ttft_s"] for r in planned if r["outcome"] == "pass"]
    third = len(ttfts_ms) // 3
    trend = [median(ttfts_ms[:third]), median(ttfts_ms[-third:])] if third > 2 else None
    late = latency.spread("late_ms", (1000 * r["late_s"] for r in planned))
    return {"p99_late_ms": late["p99_late_ms"], "ttft_trend_ms": trend}


def _writes_prose(lab: Lab) -> bool:
    """False only where the server is known to hold the miniature or the canary."""
    if lab.profile.launches:
        return not lab.profile.model.is_ours
    served_by = lab.run.read().get("served_by", {})
    is_ours = lab.profile.model.is_ours or served_by.get("model") in MINIATURES
    return not (served_by.get("stand_in") and is_ours)


def _form(lab: Lab, flaws: Iterator[Json], completed: int, temperature: float) -> Json:
    """The keys of a level that say what form its replies had."""
    if not _writes_prose(lab):
        return {"no_prose": True}
    return judging.count_flaws(list(flaws), completed, lab.strength, sampled=temperature > 0)


def sweep(lab: Lab) -> list[Json]:
    """Measure the profile's levels. Repeats take turns, so that a drift favours no level."""
    settings = LoadSettings.of(lab.profile)
    return [level(lab, n, repeat) for repeat in range(settings.repeats) for n in settings.streams]


def measure(lab: Lab) -> Frame:
    """Measure the profile's levels. The frame also has earlier levels of the same workload."""
    planned = sweep(lab)
    levels = with_earlier(
        lab, planned, "load", lambda r: _question(lab, r["max_concurrency"], r["repeat"])
    )
    return to_frame(sorted(levels, key=itemgetter("repeat", "max_concurrency")))


def with_earlier(
    lab: Lab, planned: list[Json], kind: str, question_of: Callable[[Json], Json]
) -> list[Json]:
    """The planned levels, and the earlier ones that have a verdict. The others were given up."""

    def has_a_verdict(record: Json) -> bool:
        return decide(checks(up_to_date(lab, record))) != NOT_JUDGED

    levels = {level["id"]: level for level in planned}
    for record in lab.answers(kind, question_of, valid=has_a_verdict):
        levels.setdefault(record["id"], up_to_date(lab, record))
    return list(levels.values())


def _line(level: Json) -> Sentence:
    streams, total = level["max_concurrency"], level["output_throughput"]
    if not total:
        return say("Streams {streams}: every request failed.", streams=streams)
    figures = {"streams": streams, "total": total, "ttft": level["median_ttft_ms"] / 1000}
    if not (each := level["median_decode_tok_s"]):  # no reply came in more than one piece
        return with_shares(
            say(
                "Streams {streams}: {total:.1f} tok/s in all; a median of {ttft:.2f} s TTFT.",
                **figures,
            ),
            level,
        )
    return with_shares(
        say(
            "Streams {streams}: {total:.1f} tok/s in all; medians of {each:.1f} tok/s a "
            "stream and {ttft:.2f} s TTFT.",
            each=each,
            **figures,
        ),
        level,
    )


def with_shares(line: Sentence, level: Json) -> Sentence:
    """A level's sentence, followed by its goodput and its bad replies."""
    if level.get("good_share") is not None:
        line = say(
            "{line} Goodput: {goodput:.3g} requests a second, {share:.1%} of those sent.",
            line=line,
            goodput=level["request_goodput"],
            share=level["good_share"],
        )
    if share := level.get("bad_share"):
        return say("{line} Bad replies: {share:.1%}.", line=line, share=share)
    return line


def _by_streams(levels: Rows) -> dict[int, list[Json]]:
    served = [level for level in to_rows(levels) if level.get("output_throughput")]
    return {n: group for (n,), group in sorted(stats.grouped(served, "max_concurrency").items())}


def figures(levels: Rows, names: tuple[str, ...] = COLUMNS) -> list[Json]:
    """A row for each level, with the named figures. A figure that no level has is left out."""
    rows = to_rows(levels)
    if not (known := [name for name in names if any(r.get(name) is not None for r in rows)]):
        return []
    key, label = next(pair for pair in LEVELS if pair[0] in rows[0])
    return [{label: r[key], **{n: r.get(n) for n in known}} for r in rows]


def table(levels: Rows, names: tuple[str, ...] = COLUMNS) -> Frame:
    """The levels' `figures` as a DataFrame."""
    return to_frame(figures(levels, names))


def _typical(levels: list[Json]) -> list[Json]:
    """The median repeat of each level, the fewest streams first."""
    groups = _by_streams(levels).values()
    return [sorted(group, key=itemgetter("output_throughput"))[len(group) // 2] for group in groups]


def _summary(levels: list[Json], best: Json | None, all_sound: bool) -> Conclusion:
    """Describe the lowest, the highest and the best level."""
    typical = _typical(levels)
    lines = list(dict.fromkeys(map(_line, typical[:1] + typical[-1:] or levels[:1])))
    if best and len(typical) > 1:
        text = "The highest throughput observed is {total:.1f} tok/s, with streams = {streams}."
        if not all_sound:
            text = "The fastest level with no fault has {total:.1f} tok/s, at streams = {streams}."
        lines.append(say(text, total=best["output_throughput"], streams=best["max_concurrency"]))
    headline = [_in_plain_words(best)] if best and all_sound else lines[:1]
    return Conclusion(lines, headlines=[("Load", line) for line in headline])


def _in_plain_words(level: Json) -> Sentence:
    figures = {"total": level["output_throughput"], "ttft": (level["median_ttft_ms"] or 0) / 1000}
    return with_shares(
        say(
            "With requests sent {streams} at a time, the server wrote {total:.1f} tokens a "
            "second in all, and a typical reply began after {ttft:.2f} s.",
            streams=level["max_concurrency"],
            **figures,
        ),
        level,
    )


def findings(levels: list[Json]) -> list[Sentence]:
    """Sentences on the unanswered requests and the garbled replies of one level's repeats."""
    lines = [judging.unanswered(level) for level in levels if level["failed"]]
    if judging.num_flawed(levels):
        lines.append(judging.garbled(levels))
    return lines


def conclude(levels: Rows, profile: Profile | None = None) -> Conclusion:
    """Sum up the levels. Given the profile, each level that it plans must be among them.

    Only a sound level with no flawed reply can be named as the fastest.
    """
    rows = to_rows(levels)
    groups = {n: group for (n,), group in sorted(stats.grouped(rows, "max_concurrency").items())}
    found, sound = Conclusion([]), []
    for streams, group in groups.items():
        own = [judging.answers_check(level) for level in group]
        own.append(judging.form_check(group, list(groups.values())))
        own += [judging.load_check(level) for level in group]
        if decide(own) == PASSED and not judging.num_flawed(group):
            sound += _typical(group)
        said = dict.fromkeys(line for level in group for line in caveats(level))
        warnings = [say("Streams {streams}: {line}", streams=streams, line=line) for line in said]
        found += Conclusion(findings(group), warnings, checks=own)
    if profile:
        for streams in LoadSettings.of(profile).streams:
            if len(groups.get(streams, [])) < LoadSettings.of(profile).repeats:
                found.checks.append(judging.not_measured({"max_concurrency": streams}))
    best = max(sound, key=itemgetter("output_throughput"), default=None)
    summary = _summary(rows, best, len(sound) == len(groups))
    if found.lines and found.verdict != PASSED:
        summary.headlines = [("Load", found.lines[0])]
    return summary + found


def _band(levels: list[Json], name: str) -> tuple[Any, ...] | None:
    """The middle, low and high of one level: over its requests, or for the total over repeats."""
    if name == "output_throughput":
        block = stats.Block([level[name] for level in levels])
        return block.typical_s, *block.interval_s()
    if not (known := [level for level in levels if level.get(f"median_{name}")]):
        return None
    ends = ("median", "p10", "p90")
    return tuple(median(k.get(f"{at}_{name}") or k[f"median_{name}"] for k in known) for at in ends)


@display.drawing
def curves(levels: Rows) -> display.Figure | None:
    """Draw the total throughput, each stream's speed and the TTFT, by the number of streams."""
    if not (groups := _by_streams(levels)):
        return None
    unsafe = [streams for streams, group in groups.items() if judging.num_flawed(group)]
    figure, panels = display.panels(3, 3.5, 3.0, across=3)
    drawn = (
        ("output_throughput", "total tok/s", "95% interval"),
        ("decode_tok_s", "median tok/s a stream", "10th to 90th percentile"),
        ("ttft_ms", "median TTFT in ms", "10th to 90th percentile"),
    )
    for axes, (name, title, bars) in zip(panels, drawn, strict=True):
        bands = {streams: band for streams, group in groups.items() if (band := _band(group, name))}
        display.error_bars(axes, [*bands], [*bands.values()], capsize=3, **display.line_style(0))
        display.log_x(axes, list(groups), [str(streams) for streams in groups])
        spread = any(high and high - middle > 1e-9 for middle, _, high in bands.values())
        if marked := [(streams, bands[streams][0]) for streams in unsafe if streams in bands]:
            axes.plot(*zip(*marked, strict=True), "x", label="garbled replies", **CROSS)
            axes.legend(fontsize=8)
        axes.set(xlabel="streams", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.set_title(f"{title}\n({f'bars: {bars}' if spread else 'one figure each'})", fontsize=9)
    return figure


def show(lab: Lab, levels: Rows) -> None:
    """Show the curves and the tables, and keep them for the report."""
    lab.figure("curves", "Load curves", curves(levels))
    lab.table("levels", "Levels", table(levels))
    lab.table("server", "From the server", table(levels, SERVER))


def published(lab: Lab, study: Json) -> Conclusion | None:
    names = ("max_concurrency", "output_throughput", "median_decode_tok_s", "median_ttft_ms")
    if not (levels := [dict(zip(names, row, strict=True)) for row in study.get("load", ())]):
        return None
    lab.backend.store(*({"kind": "load"} | level for level in levels))
    show(lab, levels)
    others = study.get("other_results", {}).items()
    lab.table("others", "Other results", [{"what": k, "value": v} for k, v in others])
    fastest = max(levels, key=itemgetter("output_throughput"))
    return _summary(levels, fastest, True) + Conclusion([], checks=[PUBLISHED])


def workload(records: list[Any]) -> Sentence | None:
    keys = ("prompt_words", "output_tokens", "temperature", "top_p")
    shapes = stats.grouped(samples.levels_of(records), *keys)
    said = [
        say(
            "{words} words in, {tokens} tokens out, temperature {temperature}, top_p {top_p}",
            words=w,
            tokens=n,
            temperature=t,
            top_p=p,
        )
        for w, n, t, p in shapes
    ]
    return joined(said, "{first}; {second}") if said else None
