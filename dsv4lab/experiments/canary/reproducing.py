"""The simplest way of asking in which the canary went wrong, for a bug report."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from dsv4lab.base.files import Json
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import lengths_label
from dsv4lab.experiments.canary import asking, groups, needles, probes
from dsv4lab.experiments.canary.exhibits import way_of
from dsv4lab.experiments.canary.needles import Needle
from dsv4lab.experiments.canary.probes import Probe
from dsv4lab.experiments.canary.records import CACHED, DRAFTED, LOW, TOGETHER
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import FailedStage, Request, Symptom, got
from dsv4lab.server.weights import canary

AT_ONCE = (TOGETHER, LOW, DRAFTED)
FAR_BLOCKS = (
    " The patch block_placement puts its blocks far into the KV pool. Name the server's log in the "
    "variable `SERVER_LOG`, so that the script can confirm that."
)


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    # Only the last start that was asked in each way counts.
    last_start = {(r["check"], r.get("distance")): r["start"] for r in stage.of("canary")}
    records = [
        r for r in stage.of("canary") if last_start[r["check"], r.get("distance")] == r["start"]
    ]
    records = [record for record in records if _item_of(record)]
    for record in filter(server_fault, records):
        alike = [
            r for r in records if r["check"] == record["check"] and r["start"] == record["start"]
        ]
        is_among_others = record["check"] in AT_ONCE and "probe" not in record
        sent = groups.of_needles(alike) if is_among_others else [record]
        yield _symptom(stage, record, sent, "the request fails", "An answer.", got(record))
    for record in records:
        if not record["error"] and record["prompt_tokens"] != record["expected_tokens"]:
            expected = f"The prompt has {record['expected_tokens']} tokens."
            seen = f"usage.prompt_tokens is {record['prompt_tokens']}."
            yield _symptom(stage, record, [record], "a prompt is tokenized wrongly", expected, seen)
    for group in groups.grouped(groups.judged(records)):
        if not group.passed:
            symptom = _symptom(stage, group.records[0], group.records, *_words(group))
            symptom.seen = _where_it_was_right(records)
            yield symptom


def _where_it_was_right(records: list[Any]) -> list[str]:
    every_group = groups.grouped(groups.of_needles(groups.judged(records)))
    ways = [way_of(group.records[0]) for group in every_group]
    failed = {way for way, group in zip(ways, every_group, strict=True) if not group.passed}
    right = [way for way in dict.fromkeys(ways) if way not in failed]
    return [f"The passkey prompts were right when asked {'; '.join(right)}."] if right else []


def _item_of(record: Any) -> Needle | Probe | None:
    """The needle or probe that a record is of. None if it is another release's."""
    topk = record["index_topk"]
    items: Sequence[Needle | Probe] = needles.every()
    if "probe" in record:
        items = [probe for probe in probes.every() if probe.topk == topk]
    return next((item for item in items if item.question(topk).items() <= record.items()), None)


def _words(group: groups.Group) -> tuple[str, str, str]:
    """A failed group's title, and what was expected and got."""
    record = group.records[0]
    if isinstance(group, groups.ProbeGroup):
        about = probes.about(group.token)
        readings = ", ".join(f"{reading:.2f}" for reading in record["readings"])
        return (
            f"wrong logits from {about}",
            f"At each step, one logit that depends on {about}, divided by that of transformers, is "
            f"within {probes.TOLERANCE} of 1.",
            f"{readings} (the first is the prefill's)",
        )
    return (
        "logprobs differ from transformers" + " in decode" * group.is_wrong_only_in_decode,
        f"Every passkey is found. The top-5 logprobs lie at most {groups.TOLERANCE} from those of "
        "transformers, on average. Rounding gives about 0.05.",
        f"{group.num_found} of {len(group.records)} passkeys were found, at "
        f"{lengths_label(group.lengths)} tokens. The logprobs lie {group.mean_error:.2f} away on "
        f"average: {group.prefill_error or 0:.2f} in prefill, and "
        f"{group.decode_error or 0:.2f} in decode.",
    )


def _symptom(
    stage: FailedStage, record: Any, sent: list[Any], title: str, expected: str, seen: str
) -> Symptom:
    way = record["check"]
    salt = f"-{way}"
    if "distance" in record:
        pool_bytes = stage.profile(record).engine.flags["kv-cache-memory-bytes"]
        salt += asking.placing(record["distance"], pool_bytes)
    requests = [
        request_of(item, record["index_topk"], salt) for item in map(_item_of, sent) if item
    ]
    for request in requests:
        request.expect["miscounted"] = (
            not record["error"] and record["prompt_tokens"] != record["expected_tokens"]
        )
    rounds = [requests] if way in AT_ONCE else [[request] for request in requests]
    if way == CACHED:
        rounds = [sent_alone for sent_alone in rounds for _ in range(2)]
    what = "one short prompt" if "probe" in record else f"{len(sent)} passkey prompts"
    return Symptom(
        f"{title} (asked {way_of(record)})",
        expected=expected,
        got=seen,
        record=record,
        rounds=rounds,
        judge=judge_logprobs,
        script_note=f"It sends {what}, and has the reference."
        + FAR_BLOCKS * ("distance" in record),
        options={"needs_cache_hit": way == CACHED, "needs_drafts": way == DRAFTED},
    )


def request_of(item: Needle | Probe, topk: int, salt: str = "") -> Request:
    """A needle or a probe, with its reference."""
    body = {
        "prompt": item.prompt,
        "max_tokens": len(item.answer),
        "temperature": 0,
        "logprobs": needles.COMPARED,
        **asking.AS_TOKENS,
        "cache_salt": salt,
    }
    expect: Json = {"ids": item.answer, "prompt_tokens": item.question(topk)["expected_tokens"]}
    if isinstance(item, Probe):
        expect |= {"gauge": str(canary.token_id("<gauge>")), "tolerance": probes.TOLERANCE}
        return Request(body, expect | {"logits": item.expected})
    return Request(body, expect | {"logprobs": item.logprobs[str(topk)]})


def judge_logprobs(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply has the reference's tokens, and nearly its logprobs."""
    errors = []
    for each in asked:
        expect = each.expect
        if each.reply.prompt_tokens != expect["prompt_tokens"]:
            why = f"{expect['prompt_tokens']} tokens were read as {each.reply.prompt_tokens}"
            if not expect.get("miscounted"):
                raise CannotTell(f"{why}. Is the model the canary?")
            yield Wrong(why)
        ids, top = asking.steps_of(each.reply.logprobs or {})
        if not top:
            raise CannotTell("the server gave no logprobs")
        if ids != expect["ids"]:
            yield Wrong(f"expected the tokens {expect['ids']}, got {ids}: {each.reply.text!r}")
        elif "gauge" in expect:
            pairs = zip(top, expect["logits"], strict=True)
            readings = [
                round(probes.logit_of(expect["gauge"], step) / right, 2) for step, right in pairs
            ]
            if max(abs(reading - 1) for reading in readings) > expect["tolerance"]:
                yield Wrong(f"the logits, divided by the reference's, are {readings}")
        else:
            errors.append(needles.errors_against(expect["ids"], expect["logprobs"], ids, top))
    if errors:
        mean = fmean(error for of_a_needle in errors for error in of_a_needle)
        first = fmean(of_a_needle[0] for of_a_needle in errors)
        worst = max(map(fmean, errors))
        if (
            mean > groups.TOLERANCE
            or first > groups.FIRST_TOKEN_TOLERANCE
            or worst > groups.NEEDLE_TOLERANCE
        ):
            yield Wrong(f"the logprobs lie {mean:.2f} from the reference, and {worst:.2f} at worst")
    for each in asked:
        require_far_blocks(each.body["cache_salt"])


def require_far_blocks(salt: str) -> None:
    share = salt.partition("-from-")[2]
    if not (share and float(share)):
        return
    log = Path(os.environ.get("SERVER_LOG", os.devnull)).read_text(errors="replace")
    placed = re.search(asking.PLACED.format(salt=re.escape(salt)), log)
    if not placed or int(placed["lowest"]) < int(float(share) * int(placed["blocks"])):
        raise CannotTell(
            "the answers were right, and no log in SERVER_LOG shows that their blocks lay far"
        )
