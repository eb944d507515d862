"""The audit's checks in their order, and what becomes of one whose request gets no answer."""

from collections.abc import Callable

from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import Failed, Stopped
from dsv4lab.experiments.audit import cache_use, chats, decoding, stories, streams, usage
from dsv4lab.experiments.audit.lengths import Lengths, StillThinking
from dsv4lab.experiments.audit.probes import NO_OVERLAP, TEXT, Declined, NoAnswer, NoLoad, Refused
from dsv4lab.experiments.audit.state import TRY_PARSERS, Audit, is_leak
from dsv4lab.lab import Lab
from dsv4lab.profile.flags import speculation
from dsv4lab.verdicts import NOT_JUDGED

OF_CHATS = {
    "thinking": usage.thinking,
    "conversations": usage.conversations,
    "structured": usage.structured,
    "tools": usage.tools,
}
LATER = {
    "streams": streams.check,
    "sampling": stories.sampling,
    "long_answer": stories.long_answer,
    **OF_CHATS,
    "decode": decoding.check,
    "cache_use": cache_use.check,
}
CHECKS = ("short", "length", "token_count", "cache", *LATER)
OPTIONAL = ("sampling", "long_answer", "thinking")  # a server may refuse what these ask


def examine(lab: Lab) -> Audit:
    """Make every check. One whose result would only repeat an earlier finding is not judged."""
    audit = Audit(lab)
    lengths = Lengths(audit)
    why = say("An earlier finding would hide its result.")
    try:
        _make_checks(audit, lengths)
    except StillThinking:
        why = usage.RAN_OUT
        audit.leave_open(audit.asker.check, why)
    except (Refused, Declined) as error:
        why = _refusal(error)
        audit.leave_open(audit.asker.check, why)
    except NoAnswer as error:
        why = say("The audit stopped at a request with no answer.")
        _unanswered(audit, error)
    _stray_flaw(audit)
    lengths.what_was_not_seen()
    if lengths.postponed:
        audit.leave_open("length", why)
    for check in (*CHECKS, "drafts") if speculation(lab.profile.engine.flags) else CHECKS:
        if audit.status(check) == NOT_JUDGED and check not in dict(audit.left_open):
            audit.leave_open(check, why)
    statuses = {check: audit.status(check) for check in (*CHECKS, "drafts")}
    id = "audit checks" if lab.stage == "audit" else f"audit checks in {lab.stage}"
    lab.backend.store({"kind": "audit_checks", "id": id, "statuses": statuses})
    return audit


def _make_checks(audit: Audit, lengths: Lengths) -> None:
    before = decoding.counters(audit.lab, "before")
    lengths.run()
    is_ruled_out = lengths.has_controlled and audit.status("cache_use") != "failed"
    if not is_ruled_out and _is_cache_use(audit, since=0):
        return
    after = decoding.counters(audit.lab, "after")
    hits = before.get("cache_hits"), after.get("cache_hits")
    lengths.judge_cache(None if None in hits else hits[1] - hits[0])
    decoding.drafts(audit, before, after)
    if len(audit.sound_tokens) < 2:
        return
    for check, make in LATER.items():
        known = len(audit.findings)
        _make(audit, check, make)
        if _is_cache_use(audit, since=known):
            return
    audit.served_tokens = decoding.counters(audit.lab, "at the end")["served"]
    lengths.finish()
    lengths.stray_misses()


def _stray_flaw(audit: Audit) -> None:
    """A garbled needle is a finding also where it was only asked to confirm something else."""
    if audit.findings:
        return
    for (probe, _), record in audit.asker.records.items():
        if isinstance(probe, str) or probe.sampled:
            continue
        if record["key"] and audit.is_flawed(probe, record):
            condition = say("Now and then, with no pattern")
            advice = (
                TRY_PARSERS
                if is_leak(record)
                else say(
                    "Try VLLM_ROCM_USE_AITER=0, and run `dsv4lab canary` and `dsv4lab patch "
                    "status` on this stack."
                )
            )
            audit.find(record["check"], condition, record, [probe], tries=32, advice=advice)
            return


def _make(audit: Audit, check: str, make: Callable[[Audit], None]) -> None:
    audit.asker.check = check
    try:
        if check not in OF_CHATS or usage.can_chat(audit, check):
            make(audit)
    except NoLoad:
        audit.leave_open(check, NO_OVERLAP)
    except (Refused, Declined) as error:
        if isinstance(error, Refused) and check in OPTIONAL:
            audit.skip(check, say("The server refused its request: {error}", error=error.reason))
            return
        audit.leave_open(check, _refusal(error))
        audit.streams = min(audit.streams, 1)  # the other checks can do without company


def _is_cache_use(audit: Audit, since: int) -> bool:
    """Whether the newest findings come from the cache's use. If so, they give way to that one."""
    if audit.findings[since:] and audit.status("cache_use") != "failed":
        cache_use.has_turned(audit)
    if audit.status("cache_use") != "failed":
        return False
    for hidden in audit.findings[since:-1]:
        audit.leave_open(hidden.check, say("An earlier finding would hide its result."))
    del audit.findings[since:-1]
    return True


def _refusal(error: NoAnswer) -> Sentence:
    return say(
        "The server refused a request. Mend the cause, and run the audit again: {error}",
        error=error.reason,
    )


def _condition(audit: Audit, error: NoAnswer) -> Sentence:
    if not error.probes:
        return say("When asked for the logprobs of decoding")
    first = error.probes[0]
    if isinstance(first, chats.Chat):
        condition = chats.CONDITIONS[first.shape]
        return say("{when}, with thinking on", when=condition) if first.thinking else condition
    if first.sampled and audit.asker.check == "sampling":
        return stories.WHEN_SAMPLING
    if len(error.probes) > 1:
        return say("With {streams} concurrent streams", streams=len(error.probes))
    if not first.tokens:
        return say("When writing an answer of up to {tokens:,} tokens", tokens=first.output_tokens)
    name = "when cache" if audit.asker.check == "cache" else "when truncated"
    return say(TEXT[name], tokens=first.tokens)


def _unanswered(audit: Audit, error: NoAnswer) -> None:
    """Make a finding of a request with no answer, and have the server's state diagnosed."""
    check, advice = audit.asker.check, say("Give the server's log to `dsv4lab diagnose`.")
    rounds = [error.probes] * (1 + (check == "cache")) if error.probes else []
    audit.find(check, _condition(audit, error), error.record, *rounds, advice=advice)
    try:
        audit.lab.backend.recover(error.record)
    except Failed as lost:  # it is recorded, and the finding stands
        if isinstance(lost, Stopped):
            raise
