"""A finding of the audit, for a bug report. Its stored request is judged as replay.py does it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client import form, logprobs
from dsv4lab.client.reply import flaw_in_arguments, server_fault
from dsv4lab.experiments import stats
from dsv4lab.experiments.audit import cache_use, decoding, replay, requests
from dsv4lab.experiments.audit.continuation import DISAGREEING_SHARE, FEWEST_STEPS, is_impossible
from dsv4lab.experiments.audit.judging import evidence, is_wrong
from dsv4lab.experiments.audit.requests import LONGEST_BARE_ANSWER, SHORT_ANSWER_TOKENS, json_object
from dsv4lab.experiments.needle import judging
from dsv4lab.report.bug_report import symptom
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import FEWEST_TRIES, FailedStage, Symptom

EVIDENCE = re.compile(r", (?:the (?:reply|request|key|tokens|logprobs) |step \d)")  # how it starts
MOST_PREFILLS = 512  # of one decoded text


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    records = stage.of("audit", "audit_steps")
    if not records:
        return
    for path in _stored_findings(stage):
        stored = replay.load(path)
        yield _symptom(stage, stored, _record_of(stored, records))


def _stored_findings(stage: FailedStage) -> list[Path]:
    """The files of the conclusion's findings. After a replay or a bisection, the oldest first."""
    findings = stage.results.fact("findings") if stage.name == "audit" else None
    if findings and "request" in findings[0]:
        paths = (stage.kept("audit", finding["request"]) for finding in findings)
        return [path for path in paths if path]
    return sorted(stage.run.path.glob("audit/*.json"), key=lambda path: path.stat().st_mtime)


def _record_of(stored: replay.Replay, records: list[Any]) -> Any:
    """The reply that the finding quotes."""
    wrong = [r for r in records if r["error"] or (r["kind"] == "audit" and is_wrong(r))]
    return next((r for r in wrong if evidence(r) in stored.finding), None) or next(
        (r for r in records if not r["error"]), records[0]
    )


def _symptom(stage: FailedStage, stored: replay.Replay, record: Any) -> Symptom:
    is_decode = stored.check == "decode"
    rounds = [
        [
            _as_sent(request, stored.check, len(together), stage.strength(record))
            for request in together
        ]
        for together in stored.rounds
    ]
    tries = stored.tries if stored.check == "cache_use" else max(stored.tries, FEWEST_TRIES)
    counted = tries * sum(map(len, rounds))
    options: Json = {}
    if stored.check == "cache":
        options["needs_cache_hit"] = len(rounds) > 1
        counted = tries
    elif stored.check == "cache_use":
        counted = cache_use.CONTROLS
        options = {"renumber": True, "filling_tries": tries - counted}
    # A fault that shows in every try must not pass for chance.
    by_chance = stats.most_by_chance(counted, stats.STRAY_MISS_RATE, stats.STRAY_MISS_RATE + 1e-9)
    options["excused_misses"] = min(by_chance, tries - 1)

    first = stored.rounds[-1][0]
    expected = "A reply in plain text, with no loop, markup or special token."
    if is_decode:
        expected = "Decoding gives the same logprobs as a prefill of the same tokens."
    elif first.key:
        expected = "Each reply holds the passkey that its own prompt hides, and is in plain text."
    elif "tools" in first.body or "response_format" in first.body:
        expected = "A reply with a sound tool call or sound JSON, as it was asked."
    condition, what = _parts(stored, record)
    kind = "decoding and prefill disagree" if is_decode else "a wrong answer"
    if record["kind"] == "audit" or server_fault(record):
        kind = symptom.what_is_wrong(record, kind)
    return Symptom(
        f"{kind}, {condition[:1].lower()}{condition[1:]}" if condition else kind,
        expected=expected,
        got=what,
        record=record,
        rounds=rounds,
        judge=judge_decoding if is_decode else judge_needles if first.key else judge_replies,
        tries=tries,
        script_note=_how_it_is_sent(stored, tries),
        options=options,
    )


def _parts(stored: replay.Replay, record: Any) -> tuple[str, str]:
    """A finding's condition in brief, if that can be told apart, and what it found."""
    found = stored.finding.removesuffix(f" {decoding.TO_TRY}")
    if record["kind"] == "audit" and evidence(record) in found:
        found = found[: found.index(evidence(record))] + f"{evidence(record)}."
    condition, *rest = EVIDENCE.split(found, maxsplit=1)
    return re.sub(r" \(.*\)", "", condition) if rest else "", found


def _how_it_is_sent(stored: replay.Replay, tries: int) -> str:
    at_once = max(map(len, stored.rounds))
    what = f"{at_once} requests at once" if at_once > 1 else "one request"
    if len(stored.rounds) > 1:
        what += ", and then another round that finds the prefix cache filled"
    return f"It sends {what}, up to {tries:,} times."


def _as_sent(request: requests.Request, check: str, streams: int, model: str) -> symptom.Request:
    body = {name: value for name, value in request.body.items() if name != "model"}
    is_among_others = check == "streams" or streams > 1
    if check != "decode" and (request.streamed or (is_among_others and request.streamed is None)):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    expect = request.model_dump(exclude={"path", "body", "streamed", "room"})
    return symptom.Request({"temperature": 0} | body, expect | {"model": model})


def judge_needles(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply holds its own passkey and no other request's, and is not garbled."""
    keys = {each.expect["key"] for each in asked} - {None}
    for each in asked:
        key = each.expect["key"]
        if not key:
            yield from judge_replies([each])
            continue
        is_chat = "messages" in each.body
        reply = each.reply.unless_truncated(each.expect["prompt_tokens"])
        model: form.Model = each.expect["model"] if is_chat else "weak"
        reply = reply.inspected(
            each.prompt, model, copies=not is_chat and reply.text.startswith(key)
        )
        is_an_answer = key in reply.text and len(reply.text) <= LONGEST_BARE_ANSWER
        if reply.error:
            yield Wrong(reply.error)
        elif reply.flaw:
            yield Wrong(
                f"the reply has {reply.flaw.kind}: {(reply.text or reply.reasoning)[:300]!r}"
            )
        elif any(other in reply.text for other in keys - {key}):
            yield Wrong(f"expected {key}, got the passkey of another request: {reply.text[:300]!r}")
        elif each.expect["reasons"] and not (reply.thought or is_an_answer):
            yield Wrong(f"the reply ends inside its reasoning: {reply.text[-300:]!r}")
        elif reply.reasoning and not reply.text.strip():
            raise CannotTell("the tokens ran out while the model was thinking")
        elif judging.judge(reply, [key]) != "pass":
            yield Wrong(f"expected {key}, got {reply.text[:300]!r}", is_certain=False)


def judge_replies(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply is not garbled, and any JSON or tool call in it is sound."""
    for each in asked:
        is_for_a_program = "tools" in each.body or "response_format" in each.body
        if flaw := flaw_in_json(each) if is_for_a_program else flaw_in_prose(each):
            text = each.reply.text if each.reply.text.strip() else each.reply.reasoning
            shown = form.around(text, flaw) or each.reply.tool_calls
            yield Wrong(f"the reply has {flaw.kind}: {shown!r}")


def flaw_in_prose(asked: Asked) -> form.Flaw | None:
    model: form.Model = "any" if asked.body["temperature"] else "weak"
    reply = asked.reply.inspected(asked.prompt, model, copies=True)
    flaw = reply.flaw
    if asked.body.get("ignore_eos"):  # past its natural end, a model may write anything
        flaw = form.first_loop(reply.text or reply.reasoning)
    if not flaw and asked.body["max_tokens"] > SHORT_ANSWER_TOKENS:
        return form.debris(reply.text)
    return flaw


def flaw_in_json(asked: Asked) -> form.Flaw | None:
    reply = asked.reply.inspected(asked.prompt, "weak", copies=True)
    is_cut = reply.finish_reason == "length"
    if is_cut and not (reply.flaw and reply.flaw.at < len(reply.text) - 200):
        if "tools" not in asked.body or not reply.text.strip():
            raise CannotTell("the tokens ran out")
        return None
    if reply.flaw:
        return reply.flaw
    if "response_format" in asked.body:
        schema = files.section(asked.body["response_format"], "json_schema", "schema")
        parsed = json_object(reply.text)
        is_meant_as_json = asked.expect["held_to_format"] or reply.text.lstrip().startswith("{")
        if is_meant_as_json and (parsed is None or parsed.keys() < set(schema.get("required", ()))):
            return form.Flaw("broken JSON", 0)
    if asked.expect["must_call"] and not reply.tool_calls:
        return form.Flaw("text in place of a tool call", 0)
    offered = [tool["function"]["name"] for tool in asked.body.get("tools", ())]
    for call in reply.tool_calls:
        function = call["function"]
        is_json = json_object(function["arguments"] or "{}") is not None
        if (
            function["name"] not in offered
            or not is_json
            or flaw_in_arguments([call], asked.prompt)
        ):
            return form.Flaw("a broken tool call", 0)
    return None


def judge_decoding(asked: list[Asked]) -> Iterator[Wrong]:
    """Each decoded step must have the logprobs that a prefill of the text before it gives."""
    first = asked[0]
    steps = logprobs.steps_in(first.reply)
    pairs = []
    for index in range(1, min(len(steps), MOST_PREFILLS)):
        prompt = first.body["prompt"] + "".join(step.token for step in steps[:index])
        fresh = {
            "prompt": prompt,
            "max_tokens": 1,
            "cache_salt": f"{first.body['cache_salt']}{index}",
        }
        reply = first.server.ask(first.body | fresh)
        is_read_alike = reply.prompt_tokens in (None, (first.reply.prompt_tokens or 0) + index)
        if is_read_alike and (prefilled := logprobs.steps_in(reply)):
            pairs.append((steps[index], prefilled[0]))
            if is_impossible(*pairs[-1]):
                yield Wrong(
                    f"step {index + 1} decoded {steps[index]}, and a prefill gives {prefilled[0]}"
                )
    if len(pairs) < FEWEST_STEPS:
        raise CannotTell("too few steps came with logprobs that could be compared")
    differing = [pair for pair in pairs if logprobs.disagree(*pair)]
    if len(differing) >= max(FEWEST_STEPS, DISAGREEING_SHARE * len(pairs)):
        decoded, prefill = differing[0]
        yield Wrong(
            f"{len(differing)} of {len(pairs)} steps differ: decoded {decoded}, prefilled {prefill}"
        )
