"""The checks of the levels at a rate, and the sentences that sum them up."""

from collections.abc import Iterator
from operator import itemgetter

from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load import concluding as of_a_level
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.records import Level
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.rates import targets
from dsv4lab.frames import Rows, to_rows
from dsv4lab.profile import Profile
from dsv4lab.verdicts import PASSED, Check


def conclude(levels: Rows, profile: Profile) -> Conclusion:
    """Sum up the rates. Each has a level's checks, and a search must also find a rate."""
    settings = LoadSettings.of(profile)
    records: list[Level] = sorted(to_rows(levels), key=itemgetter("request_rate"))
    conclusion = Conclusion([], checks=_plan_checks(records, settings))
    if not records:
        return conclusion

    best = targets.highest_met(records, settings) if settings.goodput else None
    miss = targets.lowest_miss(records, settings)
    if settings.goodput and (settings.search_rate or len(records) > 1):
        conclusion.lines.append(_describe_highest(best, miss, settings))
        conclusion.facts["highest_rate"] = best["request_rate"] if best else None
    described = [best or records[0]] if settings.search_rate else [records[0], records[-1]]
    conclusion.lines += dict.fromkeys(map(describe, described))

    findings = []
    warnings = []
    for level in records:
        findings += of_a_level.findings([level])
        if best and settings.search_rate and level["request_rate"] > best["request_rate"]:
            conclusion.checks += _overload_checks(level, is_lowest_miss=level is miss)
        else:
            conclusion.checks += judging.checks(level)
        if level in described or not settings.search_rate:
            for note in _caveats(level):
                warnings.append(say("Rate {rate:g}: {line}", rate=level["request_rate"], line=note))

    headline = findings[0] if findings and conclusion.verdict != PASSED else conclusion.lines[0]
    conclusion.headlines.append(("Load", headline))
    conclusion.lines += findings
    conclusion.warnings += dict.fromkeys(warnings)
    return conclusion


# The checks


def _plan_checks(levels: list[Level], settings: LoadSettings) -> list[Check]:
    """The check of the search, or else one for each of the profile's rates that has no record."""
    if settings.search_rate:
        return [_search_check(levels, settings)]
    measured = {level["request_rate"] for level in levels}
    absent = [rate for rate in settings.rates if rate not in measured]
    return [judging.not_measured({"request_rate": rate}) for rate in absent]


def _search_check(levels: list[Level], settings: LoadSettings) -> Check:
    name = say("a rate within the targets")
    if not levels:
        return Check.not_made(name, say("No rate was measured. Run the whole stage."))
    if targets.highest_met(levels, settings):
        return Check.on(name, levels, planned=1, judged=1)
    lowest = min(levels, key=itemgetter("request_rate"))
    if lowest["failed"] or judging.load_check(lowest).missing:
        why = say("Even the lowest rate was not measured soundly.")
        return Check.on(name, levels, planned=1, judged=0, missing=why)
    return Check.on(name, levels, planned=1, judged=1, fault=True)


def _overload_checks(level: Level, is_lowest_miss: bool) -> list[Check]:
    """The checks of a level with which a search overloaded the server. Being busy is no fault."""
    if targets.is_faulty(level):
        return judging.checks(level)
    if not level["completed"]:
        return []
    answered: Level = {**level, "num_prompts": level["completed"]}
    checks = [judging.form_check([answered])]
    if is_lowest_miss:  # it bounds the result, so the server must have missed, and not the client
        checks.append(judging.load_check(level))
    return checks


# The sentences


def describe(level: Level) -> Sentence:
    """A level's main figures."""
    if not level["completed"]:
        return say("Rate {rate:g}: every request failed.", rate=level["request_rate"])
    line = say(
        "Rate {rate:g}: {total:.1f} tok/s in all; TTFT median {ttft:.2f} s, p99 {p99:.2f} s.",
        rate=level["request_rate"],
        total=level["output_throughput"],
        ttft=of_a_level.median_ttft_s(level),
        p99=(level["p99_ttft_ms"] or 0) / 1000,
    )
    return of_a_level.with_shares(line, level)


def _describe_highest(best: Level | None, miss: Level | None, settings: LoadSettings) -> Sentence:
    listed = ", ".join(f"{name.upper()} {ms:g} ms" for name, ms in settings.goodput.items())
    if not best and miss and targets.cannot_keep_up(miss, settings):
        return say(
            "At the lowest rate, the queue grew too fast to go on meeting {targets}.",
            targets=listed,
        )
    if not best:
        return say(
            "No rate had only sound answers with {share:.0%} of them within {targets}.",
            share=settings.good_share,
            targets=listed,
        )
    num_good = round((best["good_share"] or 0) * best["num_prompts"])
    low, _ = stats.wilson(num_good, best["num_prompts"])
    return say(
        "The highest rate at which {share:.0%} of requests met {targets} is {rate:g} a second "
        "({count} requests; the share's 95% interval starts at {low:.0%}). {above}",
        share=settings.good_share,
        targets=listed,
        rate=best["request_rate"],
        count=best["num_prompts"],
        low=low,
        above=_describe_miss(miss, settings),
    )


def _describe_miss(miss: Level | None, settings: LoadSettings) -> Sentence:
    if not miss:
        return say("No higher rate was tried.")
    if (miss["good_share"] or 0) >= settings.good_share:
        return say("The server did not keep up {rate:g} a second.", rate=miss["request_rate"])
    return say("At {rate:g} they did not.", rate=miss["request_rate"])


def _caveats(level: Level) -> Iterator[Sentence]:
    yield from of_a_level.caveats(level)
    if level["p99_late_ms"] > targets.LATE_MS:
        yield say(
            "The client sent late: {late:.0f} ms at the 99th percentile. The latencies include it.",
            late=level["p99_late_ms"],
        )
    if growth := targets.growing_ttft_ms(level):
        first_ms, last_ms = growth
        yield say(
            "TTFT grew from {first:,.0f} to {last:,.0f} ms. If that is a queue, the server "
            "cannot keep this rate up.",
            first=first_ms,
            last=last_ms,
        )
