"""A server under load: a sweep over the number of streams, and what its levels show."""

import uuid
from collections.abc import Callable, Iterator
from operator import itemgetter
from statistics import fmean, median
from typing import Any

from dsv4lab import display
from dsv4lab.client import form, latency, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.conclusion import Conclusion, Sentence, bytes_label, clip, joined, say
from dsv4lab.experiments import (
    Beside,
    Duration,
    Experiment,
    Hook,
    Json,
    Lab,
    Verdict,
    prefill,
    stats,
)
from dsv4lab.frames import Frame, Rows, to_frame, to_rows

BUSY_CPU_SHARE = 0.85
LAG_MS = 10
WARM_UP_TOKENS = 16
THIN_HEADROOM_BYTES = 1e9
CHANCE = 0.03  # that a level has more doubtful replies than another for no reason
FEWEST_STREAMS = 8  # for a level's requests to be compared with another run's
SHAPE = {"prompt_words", "output_tokens", "temperature", "top_p", "ignore_eos", "style"}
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
    load = lab.profile.load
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
    settings = lab.profile.load.model_copy(update={"output_tokens": question["output_tokens"]})
    streams = question.get("max_concurrency", 1)

    def run(endpoint: Endpoint) -> Json:
        head = {"kind": "stream", "batch": uuid.uuid4().hex[:12], "start": endpoint.start}
        finished: list[Json] = []

        def keep(records: list[Json]) -> None:
            if records:
                lab.backend.store(*(head | lab.labels | record for record in records))
                finished.extend(records)

        sent = traffic.Traffic(endpoint, settings, streams, question["num_prompts"], keep, plan_s)
        with traffic.watching(endpoint, lab.backend.gpu_memory) as seen:
            sent.run()
        summary: Json = latency.summarise(finished) | seen | {"client_cpu_share": sent.cpu_share}
        summary["client_lag_ms"] = 1000 * latency.spread("s", sent.lags_s or [0])["p90_s"]
        summary |= _form(lab, sent, summary["completed"]) | _against_the_plan(finished)
        summary |= latency.goodput(finished, settings.goodput)
        # If the last request to end failed, the server may be gone.
        last = max(finished, key=lambda r: r["sent_s"] + r["seconds"])
        state = {key: last[key] for key in ("outcome", "error", "http_status")}
        return {"batch": head["batch"], "seconds": summary["duration"], **state, **summary}

    return with_goodput(lab, lab.measure(kind, question, run, line=line, prepare=prepare))


def with_goodput(lab: Lab, level: Json) -> Json:
    """A stored level under today's targets. Other targets need no new request."""
    if level.get("targets_ms", {}) == (targets_ms := lab.profile.load.goodput):
        return level
    requests = [r for r in lab.run.records.of("stream") if r["batch"] == level["batch"]]
    return level | latency.goodput(requests, targets_ms)


def _against_the_plan(requests: list[Json]) -> Json:
    """How late planned requests were sent, and the median TTFT of their first and last third."""
    if not (planned := sorted((r for r in requests if "late_s" in r), key=itemgetter("sent_s"))):
        return {}
    ttfts_ms = [1000 * r["ttft_s"] for r in planned if r["outcome"] == "pass"]
    third = len(ttfts_ms) // 3
    trend = [median(ttfts_ms[:third]), median(ttfts_ms[-third:])] if third > 2 else None
    late = latency.spread("late_ms", (1000 * r["late_s"] for r in planned))
    return {"p99_late_ms": late["p99_late_ms"], "ttft_trend_ms": trend}


def _form(lab: Lab, sent: traffic.Traffic, completed: int) -> Json:
    """Count a level's bad and doubtful replies. Our own models write no prose to judge."""
    if lab.profile.model.is_ours or not completed:
        return {}
    flaws = sorted(sent.flaws(lab.strength), key=itemgetter("late"))
    doubtful = sum(flaw["late"] for flaw in flaws)
    counts = {"bad": len(flaws) - doubtful, "doubtful": doubtful}
    shares = {f"{name}_share": count / completed for name, count in counts.items()}
    sure = [flaw["flaw"] for flaw in flaws if not (flaw["late"] or flaw["excused"])]
    counts["sure"] = len(sure)
    counts["slips"] = sum(kind in form.SLIPS for kind in sure) if sent.settings.temperature else 0
    return counts | shares | {"flaws": flaws[:5]}


def is_broken(levels: list[Json]) -> bool:
    """Whether the bad replies are more than ignore_eos, or rare slips in sampling, explain."""
    sure, slips = (sum(level.get(name) or 0 for level in levels) for name in ("sure", "slips"))
    return sure > slips or stats.chance(sure, len(_in_form(levels)), form.SLIP_RATE) < 0.005


def _in_form(levels: list[Json]) -> list[bool]:
    """For each judged reply of these levels, whether it had no flaw at all."""
    judged = [level for level in levels if level.get("bad") is not None]
    flawed = sum(level["bad"] + level["doubtful"] for level in judged)
    return [False] * flawed + [True] * (sum(level["completed"] for level in judged) - flawed)


def _wrong(groups: dict[int, list[Json]]) -> tuple[list[int], list[int]]:
    """The levels that are wrong, and those that are wrong or may be, by their streams.

    ignore_eos spoils every level alike. So any flaw counts where another level has fewer.
    """
    replies = {n: found for n, group in groups.items() if (found := _in_form(group))}
    wrong = [n for n, group in groups.items() if is_broken(group)]
    unsafe = [n for n, group in groups.items() if any(level.get("bad") for level in group)]
    for n in (n for n in replies if n not in wrong):
        better = [ok for m in replies if fmean(replies[m]) > fmean(replies[n]) for ok in replies[m]]
        if better and fmean(better) - fmean(replies[n]) >= 0.25:
            unsafe.append(n)
            wrong += [n] if stats.fisher(better, replies[n]) <= CHANCE else []
    return sorted(wrong), sorted(set(unsafe))


def sweep(lab: Lab) -> list[Json]:
    """Measure the profile's levels. Repeats take turns, so that a drift favours no level."""
    settings = lab.profile.load
    return [level(lab, n, repeat) for repeat in range(settings.repeats) for n in settings.streams]


def measure(lab: Lab) -> Frame:
    """Measure the profile's levels. The frame also has earlier levels of the same workload."""
    sweep(lab)
    levels = lab.answers("load", lambda r: _question(lab, r["max_concurrency"], r["repeat"]))
    levels.sort(key=itemgetter("repeat", "max_concurrency"))
    return to_frame(with_goodput(lab, level) for level in levels)


def _line(level: Json) -> Sentence:
    streams, total = level["max_concurrency"], level["output_throughput"]
    if not total:
        return say("Streams {streams}: every request failed.", streams=streams)
    text = (
        "Streams {streams}: {total:.1f} tok/s in all; "
        "medians of {each:.1f} tok/s a stream and {ttft:.2f} s TTFT."
    )
    each, ttft_s = level["median_decode_tok_s"] or 0.0, level["median_ttft_ms"] / 1000
    return with_shares(say(text, streams=streams, total=total, each=each, ttft=ttft_s), level)


def with_shares(line: Sentence, level: Json) -> Sentence:
    """A level's sentence, followed by its goodput and its bad replies."""
    if level.get("good_share") is not None:
        text = "{line} Goodput: {goodput:.3g} requests a second, {share:.1%} of those sent."
        line = say(text, line=line, goodput=level["request_goodput"], share=level["good_share"])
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


def caveats(level: Json) -> Iterator[Sentence]:
    """What a reader must know before trusting a level's figures."""
    wanted = min(level.get("max_concurrency", 0), level["num_prompts"])
    if level["client_cpu_share"] > BUSY_CPU_SHARE or level["client_lag_ms"] > LAG_MS:
        text = (
            "The client may be the bottleneck: it used {share:.0%} of a core and ran "
            "{lag:.0f} ms late."
        )
        yield say(text, share=level["client_cpu_share"], lag=level["client_lag_ms"])
    if level["failed"]:
        text = "Failed requests: {count}. The first: {error}"
        yield say(text, count=level["failed"], error=clip("".join(level["errors"][:1]), 300))
    if 0 < level["peak_streams"] < wanted:
        yield say("Only {count} were ever open at once.", count=level["peak_streams"])
    if 0 < 2 * (decoding := level["peak_decoding"]) <= wanted:
        yield say("At most {count} decoded at once; the rest were waiting.", count=decoding)
    if level["without_usage"]:
        yield say("The server gave no usage, so chunks were counted as tokens.")
    if level.get("asked_again"):
        text = "Requests that waited for a busy server, which their times include: {count}."
        yield say(text, count=level["asked_again"])
    if unsure := level.get("bad") is not None and level["bad"] + level["doubtful"] - level["sure"]:
        text = (
            "Replies with a flaw that ignore_eos may have caused: {count}. To judge them, turn "
            "ignore_eos off."
        )
        yield say(text, count=unsure)
    if level["cached_requests"]:
        yield say("Some prompts hit the prefix cache, which flatters TTFT.")
    if level["total_output_tokens"] < 0.9 * level["completed"] * level["output_tokens"]:
        yield say("Answers ended before the asked length.")
    if level["preemptions"]:
        yield say("Requests were preempted for lack of KV cache.")
    headroom_bytes = (level["gpu_total_bytes"] or 1e18) - (level["gpu_used_bytes"] or 0)
    if headroom_bytes < THIN_HEADROOM_BYTES:
        text = "GPU headroom fell to {size}. A first long request may fail."
        yield say(text, size=bytes_label(headroom_bytes))


def _summary(levels: list[Json]) -> Conclusion:
    """Describe the lowest, the highest and the best level, each by its median repeat.

    A level with bad replies or failed requests is never the best, and bad replies fail the stage.
    """
    total, groups = itemgetter("output_throughput"), _by_streams(levels)
    typical = [sorted(group, key=total)[len(group) // 2] for group in groups.values()]
    lines = list(dict.fromkeys(map(_line, typical[:1] + typical[-1:] or levels[:1])))
    wrong, unsafe = _wrong(groups)
    for streams in unsafe:
        first = next(flaw for level in groups[streams] for flaw in level.get("flaws") or ())
        replies, quoted = _in_form(groups[streams]), repr(first["text"])
        text = "Streams {streams}: {count} of {total} replies are garbled. One has {flaw}: {text}"
        counts = {"count": replies.count(False), "total": len(replies)}
        lines.append(say(text, streams=streams, flaw=say(first["flaw"]), text=quoted, **counts))
    unsafe += [level["max_concurrency"] for level in levels if level.get("failed")]
    sound = [level for level in typical if level["max_concurrency"] not in unsafe]
    if len(typical) > 1 and sound:
        best = max(sound, key=total)
        text = "The highest throughput observed is {total:.1f} tok/s, with streams = {streams}."
        if len(sound) < len(typical):
            text = "The fastest level with no fault has {total:.1f} tok/s, at streams = {streams}."
        lines.append(say(text, total=best["output_throughput"], streams=best["max_concurrency"]))
    headline = [_in_plain_words(max(sound, key=total))] if sound and not unsafe else lines[:1]
    return Conclusion(lines, [], not wrong, headlines=[("Load", line) for line in headline])


def _in_plain_words(level: Json) -> Sentence:
    text = (
        "With requests sent {streams} at a time, the server wrote {total:.1f} tokens a second in "
        "all, and a typical reply began after {ttft:.2f} s."
    )
    figures = {"total": level["output_throughput"], "ttft": (level["median_ttft_ms"] or 0) / 1000}
    return with_shares(say(text, streams=level["max_concurrency"], **figures), level)


def conclude(levels: Rows) -> Conclusion:
    """Sum up the levels. It fails when any request did, or a reply was bad."""
    rows, warnings = to_rows(levels), []
    text = "Streams {streams}: {line}"
    for level in rows:
        warnings += [say(text, streams=level["max_concurrency"], line=w) for w in caveats(level)]
    passed = not any(level["failed"] for level in rows)
    return _summary(rows) + Conclusion([], list(dict.fromkeys(warnings)), passed)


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
    _, unsafe = _wrong(groups)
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


def _published(lab: Lab, study: Json) -> Conclusion | None:
    names = ("max_concurrency", "output_throughput", "median_decode_tok_s", "median_ttft_ms")
    if not (levels := [dict(zip(names, row, strict=True)) for row in study.get("load", ())]):
        return None
    lab.backend.store(*({"kind": "load"} | level for level in levels))
    show(lab, levels)
    others = study.get("other_results", {}).items()
    lab.table("others", "Other results", [{"what": k, "value": v} for k, v in others])
    return _summary(levels)


def workload(records: list[Any]) -> Sentence | None:
    text = "{words} words in, {tokens} tokens out, temperature {temperature}, top_p {top_p}"
    keys = ("prompt_words", "output_tokens", "temperature", "top_p")
    shapes = stats.grouped(_levels(records), *keys)
    said = [say(text, words=w, tokens=n, temperature=t, top_p=p) for w, n, t, p in shapes]
    return joined(said, "{first}; {second}") if said else None


def _levels(records: list[Any]) -> list[Json]:
    return [r for r in records if r["kind"] in ("load", "rate") and "batch" in r]


def _label(level: Json) -> str:
    if level["kind"] == "rate":
        return "{request_rate:g} requests a second ({arrivals})".format_map(level)
    return f"{level['max_concurrency']} streams"


def _verdicts(records: list[Any]) -> Iterator[Verdict]:
    for level in _levels(records):
        part = f"load, sound replies at {_label(level)}"
        cell = (part, str(level.get("settings")), *map(level.get, sorted(SHAPE)))
        for passed in [*_in_form([level]), *[None] * level["failed"]]:
            yield Verdict("load, sound replies", part, cell, passed)


def _durations(records: list[Any]) -> Iterator[Duration]:
    yield from prefill.durations(records)
    levels = {r["batch"]: r for r in _levels(records)}
    for r in (r for r in records if r["kind"] == "stream" and r["outcome"] == "pass"):
        if (level := levels.get(r["batch"])) and level["completed"] >= FEWEST_STREAMS:
            shape = _label(level) + ", {prompt_words} words in, {output_tokens} out"
            yield Duration(f"{shape.format(**level)}: TTFT s", r["ttft_s"])
            if r["completion_tokens"] and (tpot_s := latency.tpot_s(r)) > 0:
                yield Duration(f"{shape.format(**level)}: TPOT s", tpot_s)


Experiment(
    "08",
    "load",
    "Load",
    needs=(
        *("load.streams", "load.rates", "load.search_rate"),
        *("load.prefill_tokens", "load.isolation_tokens"),
    ),
    place=30,
    published=_published,
    beside=Beside("mi300x", "curves"),
    workload=workload,
    asks=("needle", "stream"),
    verdicts=_verdicts,
    durations=_durations,
).register()
