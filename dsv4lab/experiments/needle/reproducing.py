"""A needle that went wrong, for a bug report."""

from collections.abc import Iterator
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client import prompts
from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments.needle import judging
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import (
    FailedStage,
    Request,
    Symptom,
    got,
    tally,
    tries_for,
    what_is_wrong,
)


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    """The shortest prompt comes first, and one that was cold before one from the cache."""
    wrong = stage.wrong("needle")
    for record in sorted(wrong, key=lambda r: (r["cache"] != "cold", r["target_tokens"])):
        if prompt := stage.kept_text("prompts", record.get("prompt_file")):
            yield _symptom(stage, record, prompt)


def _symptom(stage: FailedStage, record: Any, prompt: str) -> Symptom:
    same_server = [r for r in stage.of("needle") if r.get("settings") == record.get("settings")]
    same_server.sort(key=lambda each: each["target_tokens"])
    alike = [each for each in same_server if _label(each) == _label(record)]
    is_chat = record["style"] == "chat"
    expect = {
        "keys": [record["key"]] if "wording" in record else record["key"].split(),
        "decoys": list(_decoys(record)),
        "model": stage.strength(record) if is_chat else "weak",
        "copies": "wording" in record,
        "prompt_tokens": record["prompt_tokens"] or 0,
    }
    request = Request(stage.body(record, prompt, record["style"]), expect)
    is_cached = record["cache"] != "cold"
    length = tokens_label(record["target_tokens"])
    title = f"{what_is_wrong(record, 'wrong retrieval')} with a prompt of {length} tokens"
    tokens = record["prompt_tokens"] or record["target_tokens"]
    asked = (
        f"The prompt has {tokens:,} tokens, with a passkey at depth {record['depth']:.0%}, "
        "and asks for it. Decoding is greedy."
    )
    options: Json = {}
    if is_cached:
        title += ", on a prefix cache hit"
        asked += " It is sent twice, and the second answer is the wrong one."
        options["needs_cache_hit"] = True
    if "wording" in record and record["outcome"] == "wrong" and record["key"] in record["answer"]:
        options["blind"] = "the answer was judged by code of the reporter's own"
    return Symptom(
        title,
        expected=f"A reply that holds {record['key']}.",
        got=got(record),
        record=record,
        rounds=[[request]] * (2 if is_cached else 1),
        judge=judge_needles,
        tries=tries_for(alike),
        asked=asked,
        seen=[tally(same_server, _label)],
        options=options,
    )


def _label(record: Any) -> str:
    cached = "" if record["cache"] == "cold" else " from the cache"
    return f"at {tokens_label(record['target_tokens'])}{cached}"


def _decoys(record: Any) -> tuple[str, ...]:
    trial = {
        "tokens": record["target_tokens"],
        "depth": record["depth"],
        "repeat": record["repeat"],
    }
    kind = record["task"], record["language"], record["style"]
    return prompts.draw_task(*kind, seed=record["seed"], **trial).decoys


def judge_needles(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply holds each passkey as a whole word, and is not garbled."""
    for each in asked:
        keys = each.expect["keys"]
        reply = each.reply.unless_truncated(each.expect["prompt_tokens"])
        goes_on = "prompt" in each.body and reply.text.startswith(keys[0])
        reply = reply.inspected(
            each.prompt, each.expect["model"], copies=each.expect["copies"] or goes_on
        )
        outcome = judging.judge(reply, keys, each.expect["decoys"])
        if outcome in ("truncated", "cut_off"):
            raise CannotTell(
                reply.error or f"the tokens ran out before a key: {reply.text[:300]!r}"
            )
        if outcome != "pass":
            flaw = f", which has {reply.flaw.kind}" if reply.flaw else ""
            yield Wrong(f"expected {' '.join(keys)}, got {reply.text[:300]!r}{flaw}", bool(flaw))
