"""Checks of the requests that no experiment has judged: the user's own, and those left out."""

from typing import Any

from dsv4lab.client import form
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, clip, say
from dsv4lab.runs.records import UNJUDGED
from dsv4lab.verdicts import Check


def judge_form(records: list[Any]) -> Conclusion:
    """Judge requests that no experiment judged: each must have an answer that is in form."""
    excused = [record for record in records if record.get("may_fail")]
    records = [record for record in records if not record.get("may_fail")]
    unanswered = [record for record in records if record["outcome"] in UNJUDGED]
    garbled = [record for record in records if record.get("flaw")]
    conclusion = Conclusion([])
    if unanswered:
        error = clip(unanswered[0].get("error") or say("it ran out of tokens"), 300)
        conclusion.lines.append(
            say(
                "Requests with no answer: {count} of {total}. The first: {error}",
                count=len(unanswered),
                total=len(records),
                error=error,
            )
        )
    if garbled:
        answer = repr(clip(garbled[0].get("answer") or garbled[0].get("reasoning") or "", 120))
        conclusion.lines.append(
            say(
                "Garbled replies: {count}. The first has {flaw}: {answer}",
                count=len(garbled),
                flaw=form.describe(garbled[0]["flaw"]),
                answer=answer,
            )
        )
        conclusion.lines.append(
            say("Give may_fail=True to a request whose reply is meant to look so.")
        )
    if excused:
        conclusion.warnings.append(
            say(
                "Requests that were allowed to fail, and are not judged: {count}.",
                count=len(excused),
            )
        )
    if records:
        advice = say("Mend the requests. Give may_fail=True to one that is meant to be refused.")
        check = Check.on(
            say("the requests of this notebook"),
            records,
            judged=len(records) - len(unanswered),
            fault=bool(garbled) or any(map(server_fault, unanswered)),
            missing=advice if unanswered else "",
        )
        conclusion.checks.append(check)
    return conclusion


def is_wrong(record: Any) -> bool:
    return record["outcome"] not in ("pass", "done", *UNJUDGED)


def judge_left_out(cited: list[Any], asked: list[Any]) -> Conclusion:
    """Tell of the requests that went wrong, and that the conclusion was not given.

    Those of its own series keep it from passing. Those that the notebook tried on the side, under
    other settings or in other words, are only counted.
    """
    ids = {record["id"] for record in cited}
    kinds = {record["kind"] for record in cited}
    others = [record for record in asked if record["id"] not in ids and record["kind"] in kinds]
    series = {_series(record) for record in cited}
    of_its_series = [record for record in others if _series(record) in series]
    aside = [record for record in others if _series(record) not in series]
    conclusion = Conclusion([])
    if bad := sum(map(_went_wrong, of_its_series)):
        why = say(
            "This notebook asked {count} more than the conclusion was given, and {bad} of "
            "them did not pass. Conclude on all of them.",
            count=len(of_its_series),
            bad=bad,
        )
        conclusion.checks.append(
            Check.on(say("requests that were left out"), of_its_series, judged=0, missing=why)
        )
    if bad := sum(map(_went_wrong, aside)):
        conclusion.lines.append(
            say(
                "This says nothing of {count} requests with other settings or wording, of "
                "which {bad} did not pass.",
                count=len(aside),
                bad=bad,
            )
        )
    return conclusion


def _series(record: Any) -> str:
    return str([record.get(name) for name in ("kind", "settings", "wording")])


def _went_wrong(record: Any) -> bool:
    is_sound = record.get("outcome") in ("pass", "done") and not record.get("flaw")
    return not (is_sound or record.get("may_fail"))
