"""The audit's checks in their order, and what becomes of one whose request gets no answer."""

from collections.abc import Callable

from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import Failed, Stopped
from dsv4lab.experiments.audit import (
    advice,
    cache_use,
    chats,
    decoding,
    prefix_cache,
    stories,
    streams,
    usage,
)
from dsv4lab.experiments.audit.asking import NO_OVERLAP, Declined, NoAnswer, NoLoad, Refused
from dsv4lab.experiments.audit.findings import HIDDEN, Condition, Fault, concurrent_streams
from dsv4lab.experiments.audit.judging import is_garbled
from dsv4lab.experiments.audit.lengths import Lengths, at_a_length
from dsv4lab.experiments.audit.needles import StillThinking
from dsv4lab.experiments.audit.records import CheckName, Counters
from dsv4lab.experiments.audit.state import Audit, AuditResult
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation
from dsv4lab.verdicts import NOT_JUDGED

CHAT_CHECKS: dict[CheckName, Callable[[Audit], None]] = {
    "thinking": usage.check_thinking,
    "conversations": usage.check_conversations,
    "structured": usage.check_structured,
    "tools": usage.check_tools,
}
# These come after the lengths, and use the needles that were right there.
LATER_CHECKS: dict[CheckName, Callable[[Audit], None]] = {
    "streams": streams.check,
    "sampling": stories.check_sampling,
    "long_answer": stories.check_long_answer,
    **CHAT_CHECKS,
    "decode": decoding.check,
    "cache_use": cache_use.check,
}
CHECKS: tuple[CheckName, ...] = ("short", "length", "token_count", "cache", *LATER_CHECKS)
MAY_BE_REFUSED = ("sampling", "long_answer", "thinking")  # a server need not offer these


def examine(lab: Lab) -> AuditResult:
    """Make every check. One whose result would only repeat an earlier finding is not judged."""
    audit = Audit.begin(lab)
    card = audit.card
    lengths = Lengths(audit)
    why_not_made = _make_checks_until_stopped(audit, lengths)
    _report_any_garbled_needle(audit)
    lengths.list_what_was_not_asked()
    if lengths.postponed:
        card.leave_open("length", why_not_made)

    checks = list(CHECKS)
    if card.has_judged("drafts") or speculation(lab.profile.engine.flags):
        checks.append("drafts")
    for check in checks:
        if card.status(check) == NOT_JUDGED and not card.why_open(check):
            card.leave_open(check, why_not_made)
    _store_statuses(audit)
    return AuditResult(
        lab,
        card,
        statuses={check: card.status(check) for check in checks},
        replies=audit.asker.replies,
        other_records=audit.asker.other_records,
        used_tokens=audit.known.used_tokens,
        served_tokens=audit.known.served_tokens,
    )


def _store_statuses(audit: Audit) -> None:
    """Store each check's status, for `compare`."""
    lab = audit.lab
    checks: list[CheckName] = [*CHECKS, "drafts"]
    statuses = {check: audit.card.status(check) for check in checks}
    id = "audit checks" if lab.stage == "audit" else f"audit checks in {lab.stage}"
    lab.backend.store({"kind": "audit_checks", "id": id, "statuses": statuses})


def _make_checks_until_stopped(audit: Audit, lengths: Lengths) -> Sentence:
    """Make the checks, and return the reason to give for any that was not reached."""
    try:
        _make_checks(audit, lengths)
    except StillThinking:
        audit.card.leave_open(audit.asker.check, usage.RAN_OUT)
        return usage.RAN_OUT
    except (Refused, Declined) as error:
        audit.card.leave_open(audit.asker.check, _refusal(error))
        return _refusal(error)
    except NoAnswer as error:
        _report_no_answer(audit, error)
        return say("The audit stopped at a request with no answer.")
    return HIDDEN


def _make_checks(audit: Audit, lengths: Lengths) -> None:
    before = decoding.read_counters(audit.lab, "before")
    lengths.run()
    cache_use_is_ruled_out = lengths.has_tested_cache_use and not audit.card.has_failed("cache_use")
    if not cache_use_is_ruled_out and _cache_use_explains(audit, since=0):
        return
    after = decoding.read_counters(audit.lab, "after")
    lengths.cache_check.judge(_hit_tokens(before, after))
    decoding.check_drafts(audit, before, after)
    if len(audit.known.sound_tokens) < 2:
        return
    for check in LATER_CHECKS:
        earlier_findings = len(audit.card.findings)
        _make_later_check(audit, check)
        if _cache_use_explains(audit, since=earlier_findings):
            return
    audit.known.served_tokens = decoding.read_counters(audit.lab, "at the end")["served"]
    lengths.finish()


def _hit_tokens(before: Counters, after: Counters) -> float | None:
    first = before.get("cache_hits")
    last = after.get("cache_hits")
    return None if first is None or last is None else last - first


def _make_later_check(audit: Audit, check: CheckName) -> None:
    audit.asker.check = check
    try:
        if check not in CHAT_CHECKS or usage.can_chat(audit, check):
            LATER_CHECKS[check](audit)
    except NoLoad:
        audit.card.leave_open(check, NO_OVERLAP)
    except (Refused, Declined) as error:
        if isinstance(error, Refused) and check in MAY_BE_REFUSED:
            why = say("The server refused its request: {error}", error=error.reason)
            audit.card.skip(check, why)
            return
        audit.card.leave_open(check, _refusal(error))
        audit.known.streams = min(audit.known.streams, 1)  # the other checks need only one


def _cache_use_explains(audit: Audit, since: int) -> bool:
    """Whether the newest findings come from the cache's use. If so, they give way to that one."""
    card = audit.card
    if card.findings[since:] and not card.has_failed("cache_use"):
        cache_use.report_if_turned_wrong(audit)
    if not card.has_failed("cache_use"):
        return False
    card.let_last_finding_explain(since)
    return True


def _report_any_garbled_needle(audit: Audit) -> None:
    """A garbled needle is a finding also where it was only asked to confirm something else."""
    if audit.card.findings:
        return
    for (probe, _), record in audit.asker.alone.items():
        if probe.sampled or not record["key"]:
            continue
        is_chat = isinstance(probe, chats.Chat)
        is_fault = usage.has_servers_flaw(audit, record) if is_chat else is_garbled(record)
        if is_fault:
            condition = Condition(Fault.NO_PATTERN, say("Now and then, with no pattern"))
            to_try = advice.unless_leak(record, advice.CHECK_THE_STACK)
            audit.fail(record["check"], condition, record, [probe], tries=32, advice=to_try)
            return


def _refusal(error: NoAnswer) -> Sentence:
    return say(
        "The server refused a request. Mend the cause, and run the audit again: {error}",
        error=error.reason,
    )


def _report_no_answer(audit: Audit, error: NoAnswer) -> None:
    """Make a finding of a request with no answer, and have the server's state diagnosed."""
    check = audit.asker.check
    rounds = [error.probes] if error.probes else []
    if check == "cache":
        rounds *= 2  # the first fills the cache
    condition = Condition(Fault.NO_ANSWER, _when_unanswered(check, error))
    to_try = say("Give the server's log to `dsv4lab diagnose`.")
    audit.fail(check, condition, error.record, *rounds, advice=to_try)
    try:
        audit.lab.backend.recover(error.record)
    except Stopped:
        raise
    except Failed:
        pass  # the loss of the server is recorded, and the finding stands


def _when_unanswered(check: CheckName, error: NoAnswer) -> Sentence:
    if not error.probes:
        return say("When asked for the logprobs of decoding")
    first = error.probes[0]
    if isinstance(first, chats.Chat):
        when = chats.CONDITIONS[first.shape]
        return say("{when}, with thinking on", when=when) if first.thinking else when
    if first.sampled and check == "sampling":
        return stories.WHEN_SAMPLING
    if len(error.probes) > 1:
        return concurrent_streams(len(error.probes)).text
    if not first.tokens:
        return say("When writing an answer of up to {tokens:,} tokens", tokens=first.output_tokens)
    if check == "cache":
        return prefix_cache.on_a_cache_hit(first.tokens)
    return at_a_length(first.tokens)
