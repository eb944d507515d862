"""What one stored reply says of the server: right, wrong for certain, or a plain miss.

A garbled reply is wrong for certain. A miss is a well-formed reply with the wrong passkey. A sound
model misses now and then, so a miss counts only if it comes again, or too often for chance.
"""

from dsv4lab.client import form
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit.records import AuditRecord
from dsv4lab.experiments.audit.requests import OWN_FLAWS

UNLIKELY = 0.001  # misses that chance gives less often than this are a finding
DOUBTFUL = 0.01  # and these are too many to pass
MOST_LEAKED_TOKENS = 2  # with more special tokens than this, a reply is garbled


def is_right(record: AuditRecord) -> bool:
    return bool(stats.is_right(record))


def is_garbled(record: AuditRecord) -> bool:
    return "flaw" in record


def is_certainly_wrong(record: AuditRecord) -> bool:
    """Whether a reply is wrong in a way that no model is by chance."""
    return is_garbled(record) or record["outcome"] == "truncated"


def is_wrong(record: AuditRecord) -> bool:
    """Whether a reply counts against the server. One that was cut off while thinking does not."""
    if is_certainly_wrong(record):
        return True
    is_thinking = record["outcome"] == "cut_off" and record["reasoning"] and not record["answer"]
    return not (is_right(record) or is_thinking)


def is_parser_leak(record: AuditRecord) -> bool:
    """Whether a reply is sound but for markup that a parser should have taken out of it."""
    if record.get("flaw") not in (form.MARKUP, form.SPECIAL):
        return False
    rest, special_tokens = form.LEAKS[form.SPECIAL].subn("", record["answer"])
    rest = form.LEAKS[form.MARKUP].sub("", rest)
    has_passkey = (record.get("key") or "") in rest
    is_sound = bool(rest.strip()) and not form.first_loop(rest)
    return has_passkey and is_sound and special_tokens <= MOST_LEAKED_TOKENS


def describe_flaw(kind: str) -> Sentence:
    """A stored kind of flaw, in words that the report can translate."""
    return OWN_FLAWS.get(kind) or form.describe(kind)


def evidence(record: AuditRecord) -> Sentence:
    """What is wrong with a reply, as the end of a sentence."""
    if record["error"]:
        return say("the request failed: {error}", error=clip(record["error"], 300).rstrip("."))
    if is_garbled(record):
        flaw = describe_flaw(record["flaw"])
        return say("the reply has {flaw}: {text}", flaw=flaw, text=repr(record["flaw_text"]))
    answer = stats.excerpt(record)
    if record["outcome"] == "cut_off":
        return say("the tokens ran out before any key: {answer}", answer=answer)
    return say("the key was {key}, and it answered {answer}", key=str(record["key"]), answer=answer)
