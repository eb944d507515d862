"""The verdict on a finished audit, and what it says."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from dsv4lab import verdicts
from dsv4lab.conclusion import Badge, Conclusion, Sentence, joined, say
from dsv4lab.experiments.audit import replay
from dsv4lab.experiments.audit.examining import CHAT_CHECKS
from dsv4lab.experiments.audit.findings import AuditFinding, Gap
from dsv4lab.experiments.audit.judging import is_garbled
from dsv4lab.experiments.audit.records import CheckName
from dsv4lab.experiments.audit.stage import AuditSettings
from dsv4lab.experiments.audit.state import AuditResult
from dsv4lab.experiments.needle.indexer import idle_indexer
from dsv4lab.lab import Lab
from dsv4lab.verdicts import Check


class ListedFinding(TypedDict):
    """A finding as `dsv4lab audit --json` prints it."""

    check: CheckName
    message: Sentence
    request: str | None  # the path of the file to replay


def conclude(result: AuditResult) -> Conclusion:
    """Give the verdict, and store each finding's request. The facts are the command's JSON."""
    card = result.card
    findings = [_save(result.lab, finding) for finding in result.findings]
    checks = [check for name in result.statuses for check in _checks(result, name)]
    verdict = verdicts.decide(checks)
    num_passed = list(result.statuses.values()).count(verdicts.PASSED)
    warnings = list(card.notes)
    if findings:
        lines = list(_what_is_wrong(findings))
    elif verdict == verdicts.PASSED:
        lines = list(_what_held(result, num_passed))
        warnings += idle_indexer(result.lab.profile, _longest_prompt(result))
        warnings += _excused_chats(result)
    else:
        line = say(
            "The audit could not judge every check. It found nothing wrong in {made} of {total}.",
            made=num_passed,
            total=len(result.statuses),
        )
        lines = [line]
    facts = {
        "findings": findings,
        "skipped": _listed(card.skipped),
        "not_judged": _listed(card.left_open),
        "checks": [{"check": name, "status": status} for name, status in result.statuses.items()],
    }
    badge = Badge(name="audit", status=verdict)
    return Conclusion(lines, warnings, badges=[badge], facts=facts, checks=checks)


def _save(lab: Lab, finding: AuditFinding) -> ListedFinding:
    path = str(replay.save(lab, finding)) if finding.rounds else None
    return ListedFinding(check=finding.check, message=finding.line, request=path)


def _listed(gaps: list[Gap]) -> list[dict[str, str]]:
    return [{"check": gap.check, "message": gap.why} for gap in gaps]


def _checks(result: AuditResult, name: CheckName) -> Iterator[Check]:
    """One of the audit's checks as a `Check`, and one more for each part that does not apply."""
    status = result.statuses[name]
    why_open = result.card.why_open(name)
    why_skipped = result.card.why_skipped(name)
    # The needles of each length are also those of `token_count`.
    labels = ("short", "length") if name == "token_count" else (name,)
    records = [r for r in result.replies + result.other_records if r["check"] in labels]
    asked = [record for record in records if record["kind"] != "audit_round"]
    answered = [record for record in asked if not record["error"]]
    # A request that the server does not offer is listed as such, and is not planned.
    planned = max(len(answered if why_skipped else asked), 1)
    check = Check.on(
        name,
        records,
        planned=planned,
        judged=planned if status == verdicts.PASSED else min(len(answered), planned),
        fault=status == verdicts.FAILED,
        missing=joined(why_open) if why_open else "",
    )
    if status == verdicts.SKIPPED:
        yield replace(check, planned=0, judged=0, not_applying=joined(why_skipped))
        return
    yield check
    for why in why_skipped:
        yield Check.not_offered(say("a part of {check}", check=name), why)


def _what_is_wrong(findings: list[ListedFinding]) -> Iterator[Sentence]:
    yield say("The server gives wrong answers. Findings: {count}.", count=len(findings))
    for finding in findings:
        yield finding["message"]
        if path := finding["request"]:
            yield say("To send that again: dsv4lab audit --url URL --replay {path}", path=path)


def _what_held(result: AuditResult, num_passed: int) -> Iterator[Sentence]:
    yield say(
        "The audit found nothing wrong in {made} checks, with prompts of up to {longest:,} tokens.",
        made=num_passed,
        longest=_longest_prompt(result),
    )
    yield _cache_reach(result)
    yield _not_tried(result)
    yield say(
        "It cannot see a rare fault, or a model that has only become less accurate. For that, use "
        "the accuracy notebook."
    )


def _longest_prompt(result: AuditResult) -> int:
    answered = [record for record in result.replies if not record["error"]]
    return max(record["prompt_tokens"] or record["target_tokens"] for record in answered)


def _cache_reach(result: AuditResult) -> Sentence:
    line = say(
        "The last needles came after the audit had put {used:,} tokens into the cache.",
        used=result.used_tokens,
    )
    if not result.served_tokens:
        return line
    return say(
        "{line} By /metrics, the server had handled {served:,} tokens since its start.",
        line=line,
        served=result.served_tokens,
    )


def _not_tried(result: AuditResult) -> Sentence:
    sound = [record for record in result.replies if not is_garbled(record)]
    streams = 1
    if result.statuses["streams"] == verdicts.PASSED:
        streams = AuditSettings.of(result.lab.profile).streams
    return say(
        "Not tried: prompts over {prompt:,} tokens, answers over {answer:,} tokens, more than "
        "{streams} streams, a cache that has been used further, and long prompts with tools "
        "or JSON.",
        prompt=_longest_prompt(result),
        answer=max(record["completion_tokens"] or 0 for record in sound),
        streams=streams,
    )


def _excused_chats(result: AuditResult) -> Iterator[Sentence]:
    """What explains the wrong replies in the figure of an audit that passed."""
    chats = [record for record in result.replies if record["check"] in CHAT_CHECKS]
    if count := sum(map(is_garbled, chats)):
        yield say(
            "Chats with a flaw that the model may make by itself, and which is excused: {count}.",
            count=count,
        )
