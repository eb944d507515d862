"""Load that arrives at a rate, whatever the server does, and the highest rate within targets."""

import functools
import math
from collections.abc import Iterator
from operator import itemgetter

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.client import traffic
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.display import Figure
from dsv4lab.experiments import load, stats
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.stage import MAX_REQUESTS, LoadSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.verdicts import PASSED, Check

COLUMNS = (
    *("completed", "failed", "peak_streams", "request_throughput", "output_throughput"),
    *("request_goodput", "good_share", "bad_share", "doubtful_share"),
    *("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms", "p99_late_ms"),
)
LATE_MS = 10
WARM_UP_STREAMS = 4
FEWEST_REQUESTS = 10  # of a level whose length is not given in requests
MOST_LEVELS = 12  # of a search
CLOSE = 1.1  # a search ends when the rate that misses is within this factor of one that meets


def _question(lab: Lab, rate: float, repeat: int, requests: int | None = None) -> Json:
    settings = LoadSettings.of(lab.profile)
    count = requests or min(max(round(rate * settings.duration_s), FEWEST_REQUESTS), MAX_REQUESTS)
    question = settings.model_dump(include={*load.SHAPE, "arrivals"})
    return {"request_rate": float(rate), "num_prompts": count, "repeat": repeat, **question}


def level(
    lab: Lab, rate: float, repeat: int = 0, requests: int | None = None, warm: bool = False
) -> Json:
    """Measure one rate. Within a run, the same rate and repeat has the same arrivals."""
    question = _question(lab, rate, repeat, requests)
    count, seed = question["num_prompts"], (lab.run.seed, repeat)
    plan_s = traffic.arrivals_s(rate, count, question["arrivals"], seed)
    warm_up = functools.partial(load.warm_up, lab, WARM_UP_STREAMS) if warm else None
    return load.measured(lab, "rate", question, _line, plan_s, warm_up)


def _queue_grows(level: Json) -> bool:
    first_ms, last_ms = level["ttft_trend_ms"] or (0, 0)
    return bool(last_ms > 1.5 * first_ms + LATE_MS)


def _cannot_keep_up(level: Json, profile: Profile) -> bool:
    """Whether a growing queue would break a target if the level lasted twice as long."""
    if not _queue_grows(level):
        return False
    first_ms, last_ms = level["ttft_trend_ms"]
    later_ms = last_ms + 1.5 * (last_ms - first_ms)  # the two lie two thirds of a level apart
    decoding_ms = level["median_e2el_ms"] - level["median_ttft_ms"]
    expected_ms = {"ttft": later_ms, "e2el": later_ms + decoding_ms}
    return any(
        expected_ms.get(name, 0) > ms for name, ms in LoadSettings.of(profile).goodput.items()
    )


def _is_faulty(level: Json) -> bool:
    """Whether the level has a fault that too high a rate does not explain."""
    return load.is_broken([level]) or level["failed"] > level["overloaded"]


def _meets(level: Json, profile: Profile) -> bool:
    within = (level["good_share"] or 0) >= LoadSettings.of(profile).good_share
    return within and not (level["failed"] or _is_faulty(level) or _cannot_keep_up(level, profile))


def search(lab: Lab) -> list[Json]:
    """Double or halve the rate until one meets the targets and one misses them. Then close in."""
    rate, low, high = next(iter(LoadSettings.of(lab.profile).rates), 1.0), 0.0, math.inf
    levels: list[Json] = []
    while len(levels) < MOST_LEVELS and high > CLOSE * low:
        levels.append(last := level(lab, rate, warm=True))
        if _is_faulty(last):  # the search cannot pass now, and a low rate takes minutes
            break
        if _meets(last, lab.profile):
            low = rate
        else:
            high = rate
        if last["peak_streams"] <= 1 and not low:  # no request had company, so fewer cannot help
            break
        rate = 2 * low if high == math.inf else math.sqrt(low * high) or high / 2
        rate = float(f"{rate:.3g}")
    return levels


def measure(lab: Lab) -> Frame:
    """Measure the profile's rates, and search if it says so. Earlier rates are in the frame too."""
    settings = LoadSettings.of(lab.profile)
    planned = []
    for repeat in range(settings.repeats):
        planned += [level(lab, rate, repeat, warm=True) for rate in settings.rates]
    if settings.search_rate:
        planned += search(lab)
    levels = load.with_earlier(
        lab, planned, "rate", lambda r: _question(lab, r["request_rate"], r["repeat"])
    )
    return to_frame(sorted(levels, key=itemgetter("request_rate", "repeat")))


def _lowest_miss(levels: list[Json], profile: Profile) -> Json | None:
    missed = (each for each in levels if not _meets(each, profile))
    return min(missed, key=itemgetter("request_rate"), default=None)


def highest(levels: Rows, profile: Profile) -> Json | None:
    """The level of the highest rate that met the targets, with no miss at or below it."""
    miss = _lowest_miss(rows := to_rows(levels), profile)
    below = [each for each in rows if not miss or each["request_rate"] < miss["request_rate"]]
    return max(below, key=itemgetter("request_rate"), default=None)


def _line(level: Json) -> Sentence:
    if not level["completed"]:
        return say("Rate {rate:g}: every request failed.", rate=level["request_rate"])
    ttfts_s = {"ttft": level["median_ttft_ms"] / 1000, "p99": level["p99_ttft_ms"] / 1000}
    line = say(
        "Rate {rate:g}: {total:.1f} tok/s in all; TTFT median {ttft:.2f} s, p99 {p99:.2f} s.",
        rate=level["request_rate"],
        total=level["output_throughput"],
        **ttfts_s,
    )
    return load.with_shares(line, level)


def _caveats(level: Json) -> Iterator[Sentence]:
    yield from load.caveats(level)
    if level["p99_late_ms"] > LATE_MS:
        yield say(
            "The client sent late: {late:.0f} ms at the 99th percentile. The latencies include it.",
            late=level["p99_late_ms"],
        )
    if _queue_grows(level):
        first_ms, last_ms = level["ttft_trend_ms"]
        yield say(
            "TTFT grew from {first:,.0f} to {last:,.0f} ms. If that is a queue, the server "
            "cannot keep this rate up.",
            first=first_ms,
            last=last_ms,
        )


def _verdict(levels: list[Json], profile: Profile) -> Sentence:
    best, miss = highest(levels, profile), _lowest_miss(levels, profile)
    targets = ", ".join(
        f"{name.upper()} {ms:g} ms" for name, ms in LoadSettings.of(profile).goodput.items()
    )
    facts: Json = {"share": LoadSettings.of(profile).good_share, "targets": targets}
    if not best and miss and _cannot_keep_up(miss, profile):
        return say(
            "At the lowest rate, the queue grew too fast to go on meeting {targets}.",
            targets=targets,
        )
    if not best:
        return say(
            "No rate had only sound answers with {share:.0%} of them within {targets}.", **facts
        )
    low, _ = stats.wilson(round(best["good_share"] * best["num_prompts"]), best["num_prompts"])
    above = say("No higher rate was tried.")
    if miss:
        above = say("At {rate:g} they did not.", rate=miss["request_rate"])
        if miss["good_share"] >= LoadSettings.of(profile).good_share:
            above = say("The server did not keep up {rate:g} a second.", rate=miss["request_rate"])
    facts.update(rate=best["request_rate"], count=best["num_prompts"], low=low, above=above)
    return say(
        "The highest rate at which {share:.0%} of requests met {targets} is {rate:g} a second "
        "({count} requests; the share's 95% interval starts at {low:.0%}). {above}",
        **facts,
    )


def _checks(level: Json, profile: Profile, best: Json | None, miss: Json | None) -> list[Check]:
    """A search overloads the server on purpose, so there a busy server is a miss and no fault."""
    is_above = best and level["request_rate"] > best["request_rate"]
    if not (LoadSettings.of(profile).search_rate and is_above) or _is_faulty(level):
        return load.checks(level)
    if not level["completed"]:
        return []
    answered = level | {"num_prompts": level["completed"]}
    checks = [judging.form_check([answered])]
    if level is miss:  # it bounds the result, so it must be the server that missed
        checks.append(judging.load_check(level))
    return checks


def _search_check(levels: list[Json], profile: Profile) -> Check:
    name = say("a rate within the targets")
    if not levels:
        return Check.not_made(name, say("No rate was measured. Run the whole stage."))
    lowest = min(levels, key=itemgetter("request_rate"))
    if highest(levels, profile):
        return Check.on(name, levels, planned=1, judged=1)
    if lowest["failed"] or judging.load_check(lowest).missing:
        why = say("Even the lowest rate was not measured soundly.")
        return Check.on(name, levels, planned=1, judged=0, missing=why)
    return Check.on(name, levels, planned=1, judged=1, fault=True)


def _planned(levels: list[Json], profile: Profile) -> list[Check]:
    """The check of the search, or one for each of the profile's rates that has no record."""
    if LoadSettings.of(profile).search_rate:
        return [_search_check(levels, profile)]
    measured = {level["request_rate"] for level in levels}
    absent = [rate for rate in LoadSettings.of(profile).rates if rate not in measured]
    return [judging.not_measured({"request_rate": rate}) for rate in absent]


def conclude(levels: Rows, profile: Profile) -> Conclusion:
    """Sum up the rates. Each has a level's checks, and a search must also find a rate."""
    rows = sorted(to_rows(levels), key=itemgetter("request_rate"))
    found = Conclusion([], checks=_planned(rows, profile))
    if not rows:
        return found
    best = highest(rows, profile) if LoadSettings.of(profile).goodput else None
    searched = LoadSettings.of(profile).search_rate
    shown = [best or rows[0]] if searched else [rows[0], rows[-1]]
    if LoadSettings.of(profile).goodput and (searched or rows[1:]):
        found.lines.append(_verdict(rows, profile))
        found.facts["highest_rate"] = best and best["request_rate"]
    found.lines += dict.fromkeys(map(_line, shown))
    findings, lowest_miss = [], _lowest_miss(rows, profile)
    for each in rows:
        findings += load.findings([each])
        found.checks += _checks(each, profile, best, lowest_miss)
        if each in shown or not searched:
            found.warnings += [
                say("Rate {rate:g}: {line}", rate=each["request_rate"], line=w)
                for w in _caveats(each)
            ]
    leads = findings if findings and found.verdict != PASSED else found.lines
    found.headlines.append(("Load", leads[0]))
    found.lines += findings
    found.warnings = list(dict.fromkeys(found.warnings))
    return found


@display.drawing
def curves(levels: Rows, profile: Profile) -> Figure | None:
    """Draw the requests served, the TTFT and the TPOT against the rate at which they arrive."""
    rows = sorted((r for r in to_rows(levels) if r["completed"]), key=itemgetter("request_rate"))
    if not rows:
        return None
    figure, panels = display.panels(3, 3.5, 3.0, across=3)
    served = {"request_throughput": "completed", "request_goodput": "within the targets"}
    drawn: list[tuple[str, str, dict[str, str]]] = [("requests a second", "", served)]
    for name in ("ttft", "tpot"):
        lines = {f"{at}_{name}_ms": at for at in ("median", "p90", "p99")}
        drawn.append((f"{name.upper()} in ms", name, lines))
    for axes, (title, name, lines) in zip(panels, drawn, strict=True):
        for index, (key, label) in enumerate(lines.items()):
            if known := [(r["request_rate"], r[key]) for r in rows if r[key] is not None]:
                axes.plot(*zip(*known, strict=True), label=label, **display.line_style(index))
        if target_ms := LoadSettings.of(profile).goodput.get(name):
            axes.axhline(target_ms, color=display.RED, ls="--", label="latency target")
        axes.set(xlabel="arrivals a second", xlim=0, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.set_title(title, fontsize=9)
        if axes.lines:
            axes.legend(fontsize=8)
    return figure


def show(lab: Lab, levels: Rows) -> None:
    """Show the curves and the table, and keep them for the report."""
    rows = sorted(to_rows(levels), key=itemgetter("request_rate"))
    lab.figure("by_rate", "Load at a rate", curves(rows, lab.profile))
    lab.table("rates", "Rates", load.figures(rows, COLUMNS))
