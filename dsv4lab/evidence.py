"""The checks that a lab adds to every conclusion: is its evidence whole, and of this server?"""

from collections.abc import Container, Iterable
from datetime import datetime
from typing import Any

from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, clip, say
from dsv4lab.records import UNANSWERED, UNJUDGED
from dsv4lab.verdicts import Check


def of_requests(records: list[Any]) -> Conclusion:
    """Judge requests that no experiment judged: each must have an answer that is in form."""
    excused = [record for record in records if record.get("may_fail")]
    records = [record for record in records if not record.get("may_fail")]
    unanswered = [record for record in records if record["outcome"] in UNANSWERED]
    garbled = [record for record in records if record.get("flaw")]
    found = Conclusion([])
    if unanswered:
        text = "Requests with no answer: {count} of {total}. The first: {error}"
        error = clip(unanswered[0].get("error") or "", 300)
        found.lines.append(say(text, count=len(unanswered), total=len(records), error=error))
    if garbled:
        text = "Garbled replies: {count}. The first has {flaw}: {answer}"
        answer = repr(clip(garbled[0].get("answer") or garbled[0].get("reasoning") or "", 120))
        found.lines.append(
            say(text, count=len(garbled), flaw=say(garbled[0]["flaw"]), answer=answer)
        )
    if wrong := sum(_is_wrong(record) for record in records):
        text = "Answers that were judged wrong: {count} of {total}."
        found.warnings.append(say(text, count=wrong, total=len(records)))
    if excused:
        text = "Requests that were allowed to fail, and are not judged: {count}."
        found.warnings.append(say(text, count=len(excused)))
    if records:
        advice = say("Mend the requests. Give may_fail=True to one that is meant to be refused.")
        check = Check.on(
            say("the requests of this notebook"),
            records,
            judged=len(records) - len(unanswered),
            fault=bool(garbled) or any(map(server_fault, unanswered)),
            missing=advice if unanswered else "",
        )
        found.checks.append(check)
    return found


def _is_wrong(record: Any) -> bool:
    return record["outcome"] not in ("pass", "done", *UNJUDGED)


def left_out(cited: list[Any], asked: Iterable[Any]) -> list[Check]:
    """A check for the requests that went wrong, and that a filter kept from the conclusion."""
    ids = {record["id"] for record in cited}
    experiments = {_experiment(record) for record in cited}
    others = [r for r in asked if r["id"] not in ids and _experiment(r) in experiments]
    bad = [r for r in others if r["outcome"] not in ("pass", "done") or r.get("flaw")]
    bad = [record for record in bad if not record.get("may_fail")]
    if not bad:
        return []
    text = (
        "This notebook asked {count} more than the conclusion was given, and {bad} of them did "
        "not pass. Conclude on all of them."
    )
    why = say(text, count=len(others), bad=len(bad))
    return [Check.on(say("requests that were left out"), others, judged=0, missing=why)]


def _experiment(record: Any) -> str:
    """What tells one series of requests from another that a notebook may try on the side."""
    return str([record.get(name) for name in ("kind", "settings", "wording")])


def of_another_server(how: str) -> Check:
    text = "They are not all from the server as it is now: {how}. Run the notebook again."
    return Check.not_made(say("the answers"), say(text, how=how))


def when_given(records: list[Any]) -> Sentence:
    """The sentence that dates the stored answers on which a result rests."""
    times = [record["time"] for record in records]
    first, last = (date(moment) for moment in (min(times), max(times)))
    if first == last:
        return say("Stored results reused: {count}, given at {time}.", count=len(times), time=last)
    text = "Stored results reused: {count}, given from {first} to {last}."
    return say(text, count=len(times), first=first, last=last)


def date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M %z}"


def no_longer_asked(stored: list[Any], used: Container[str]) -> list[str]:
    """The ids of failed requests that the notebook has since dropped, as after a mended field."""
    return [r["id"] for r in stored if r["outcome"] in UNANSWERED and r["id"] not in used]
