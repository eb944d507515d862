"""From a sweep's results to which value to use at which length."""

from __future__ import annotations

import math
from statistics import fmean

from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say, tokens_label
from dsv4lab.files import Json
from dsv4lab.studies import indexer, recall, timing
from dsv4lab.studies.series import Series
from dsv4lab.studies.timing import FASTER, SAME, SLOWER, TOO_FEW, Race

CONFIRMED = {True: "faster, confirmed", None: "faster, provisional", False: SAME}


def standing(series: Series, length: int, race: Race, value: str, rival: str) -> str:
    """A race's verdict, after what fresh restarts had to say about it."""
    verdict = race.verdict(value, rival)
    if verdict == FASTER:
        return CONFIRMED[series.confirmed(length, value, rival)]
    if verdict == SLOWER:
        held = series.confirmed(length, rival, value)
        return CONFIRMED[held].replace(FASTER, SLOWER)
    return verdict


def timing_table(series: Series) -> list[Json]:
    rows = []
    for length, race in series.races().items():
        records = timing.usable(series.timings_at(length))
        for (value, phase), block in timing.blocks(records).items():
            own = [r for r in records if (r["value"], r["phase"]) == (value, phase)]
            tokens = fmean(record["prompt_tokens"] or length for record in own)
            low_s, high_s = block.interval_s() or (None, None)
            raced = phase == "sweep" and value != race.baseline
            verdict = standing(series, length, race, value, race.baseline) if raced else None
            rows.append(
                {
                    series.key: value,
                    "target_tokens": length,
                    "phase": phase,
                    "runs": len(block),
                    "ttft_s": block.typical_s,
                    "low_95_s": low_s,
                    "high_95_s": high_s,
                    "prefill_tok_s": tokens / block.typical_s if series.times_prefill else None,
                    "verdict": verdict or ("baseline" if value == race.baseline else ""),
                }
            )
    return rows


def contests(series: Series) -> set[tuple[int, str, str]]:
    """Each length, winner and rival that fresh restarts have to confirm."""
    found = set()
    for length, race in series.races().items():
        pairs = [race.winner(), _contenders(series, length, race)]
        found |= {(length, *p) for p in pairs if p and race.verdict(*p) == FASTER}
    return found


def _usual(series: Series, length: int) -> str:
    """What to use where speed gives no reason to choose."""
    passing = series.passing(length)
    return series.own if series.own in passing else passing[0]


def _contenders(series: Series, length: int, race: Race) -> tuple[str, str] | None:
    """The fastest of the values that pass at this length, and the one it has to beat."""
    timed = sorted((v for v in series.passing(length) if v in race.blocks), key=race.level)
    if len(timed) < 2:
        return None
    usual = _usual(series, length)
    return timed[0], usual if usual in timed[1:] else timed[1]


def _choose(series: Series, length: int) -> tuple[str | None, Sentence]:
    if not series.passing(length):
        tried = any(series.cell(value, length).judged for value in series.values)
        return None, say("no value passed every trial" if tried else "not tested")
    usual, race = _usual(series, length), series.races().get(length)
    if len(series.passing(length)) == 1:
        return usual, say("the only value that passed every trial")
    pair = _contenders(series, length, race) if race else None
    verdict = standing(series, length, race, *pair) if race and pair else "not timed"
    if pair and verdict == TOO_FEW:
        return pair[0], say("the lowest TTFT observed among those that pass; too few runs")
    if pair and verdict.startswith(FASTER):
        return pair[0], say("the fastest that passes; {verdict}", verdict=say(verdict))
    if usual == series.own:
        return usual, say("the default, and it passes; {verdict}", verdict=say(verdict))
    return usual, say("the smallest that passes; {verdict}", verdict=say(verdict))


def recommend(series: Series) -> list[Json]:
    rows = []
    for length in series.lengths:
        value, why = _choose(series, length)
        cells = {n: series.cell(value, n) for n in series.lengths} if value else {}
        unsafe = [n for n, cell in cells.items() if cell.missed]
        unknown = [
            n for n, cell in cells.items() if not (cell.missed or cell.clean(series.planned))
        ]
        rows.append(
            {
                "target_tokens": length,
                series.key: value,
                "why": why,
                "passed": cells[length].label if value else None,
                "low_95": cells[length].interval[0] if value else None,
                "not_safe_at": lengths_label(unsafe),
                "not_shown_at": lengths_label(unknown),
            }
        )
    return rows


def _timing_line(series: Series, length: int, race: Race) -> Sentence:
    best, pair = min(race.blocks, key=race.level), race.winner()
    what = "TTFT at {length}" if series.times_prefill else "TTFT behind a prefill of {length}"
    facts: Json = {"what": say(what, length=tokens_label(length)), "key": series.key, "value": best}
    verdict = standing(series, length, race, *pair) if pair else race.verdict(best, race.baseline)
    if verdict == SAME and pair:
        text = (
            "{what}: no difference. {key} {value} looked faster, "
            "and fresh restarts did not confirm it."
        )
        return say(text, **facts)
    if verdict == SAME:
        text = (
            "{what}: no difference. No setting is fastest beyond the noise and the drift of "
            "{drift:+.0%}."
        )
        return say(text, what=facts["what"], drift=math.expm1(race.drift or 0))
    rival = pair[1] if pair else race.baseline
    if best == rival:
        return say(
            "{what}: the lowest observed is with {key} {value}. Verdict: too few runs.", **facts
        )
    ratio = math.exp(race.level(best) - race.level(rival))
    gain = "{lower:.1%} lower than with {rival}"
    if series.times_prefill:
        gain = "{lower:.1%} lower than with {rival} (effective prefill {higher:.1%} higher)"
    facts["gain"] = say(gain, rival=rival, lower=1 - ratio, higher=1 / ratio - 1)
    text = "{what}: the lowest observed is with {key} {value}, {gain}. Verdict: {verdict}."
    return say(text, **facts, verdict=say(verdict))


def _findings(series: Series) -> tuple[list[Sentence], list[Sentence]]:
    lines, warnings = [], [*series.notes, *recall.caveats(series.trials)]
    chosen: dict[str | None, list[int]] = {}
    for row in recommend(series):
        chosen.setdefault(row[series.key], []).append(row["target_tokens"])
    for value, lengths in chosen.items():
        facts = {"key": series.key, "lengths": lengths_label(lengths)}
        if value is None:
            if failing := [
                n for n in lengths if any(series.cell(v, n).missed for v in series.values)
            ]:
                text = "At {lengths} tokens no value of {key} passed every trial."
                lines.append(say(text, key=series.key, lengths=lengths_label(failing)))
            if unjudged := [n for n in lengths if n not in failing]:
                text = "At {lengths} tokens too few answers came to judge any value."
                lines.append(say(text, lengths=lengths_label(unjudged)))
        elif unsafe := [n for n in series.lengths if series.cell(value, n).missed]:
            text = "Use {key} {value} at {lengths} tokens. It is not safe at {unsafe}."
            lines.append(say(text, value=value, unsafe=lengths_label(unsafe), **facts))
        else:
            lines.append(say("Use {key} {value} at {lengths} tokens.", value=value, **facts))
    lines += [
        _timing_line(series, n, race) for n, race in series.races().items() if len(race.blocks) > 1
    ]
    if indexer.points(series):
        health = indexer.health(series)
        lines.append(health.sentence)
        if health.boundary:
            text = (
                "The boundary lies between coverage {low:.4g}, the highest that missed, "
                "and {high:.4g}."
            )
            lines.append(say(text, low=health.boundary[0], high=health.boundary[1]))
    if series.is_topk:
        for length, passed, missed in series.reversals():
            text = (
                "Not monotonic at {length} tokens: {passed} passed, and the larger {missed} missed."
            )
            warnings.append(say(text, length=tokens_label(length), passed=passed, missed=missed))
    for value, failure in series.failures.items():
        text = "{key} {value} did not run to its end ({kind}): {what}"
        facts = {"kind": failure["diagnosis"]["kind"], "what": failure["what"]}
        warnings.append(say(text, key=series.key, value=value, **facts))
    for length, value in series.undecided():
        text = (
            "{key} {value} is undecided at {length} tokens: it never missed, "
            "and some trials got no verdict."
        )
        warnings.append(say(text, key=series.key, value=value, length=tokens_label(length)))
    if elsewhere := ", ".join(series.timed_elsewhere()):
        text = "Timings from other hardware are not ranked against the baseline: {values}."
        warnings.append(say(text, values=elsewhere))
    if lost := len(series.timings) - len(timing.usable(series.timings)):
        warnings.append(
            say("Timings left out, as failed or served from the cache: {count}.", count=lost)
        )
    return lines, warnings


def conclude(results: list[Series]) -> Conclusion:
    conclusion = Conclusion([])
    for series in results:
        for said, kept in zip(
            _findings(series), (conclusion.lines, conclusion.warnings), strict=True
        ):
            kept += [
                say("{arm}: {line}", arm=series.name, line=s) if series.name else s for s in said
            ]
    alike = [
        line
        for series in results
        if series.is_topk
        for line in indexer.redundant(
            {n: series.tried(n) for n in {*series.lengths, *series.races()}}
        )
    ]
    conclusion.warnings += dict.fromkeys(alike)
    measured = any(recall.Cell(s.trials).judged or timing.usable(s.timings) for s in results)
    if not measured:
        conclusion.lines.insert(0, say("No point of the sweep gave a result."))
    conclusion.passed = measured
    return conclusion
