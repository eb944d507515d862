"""The verdict: the first operator that is off, or what it means that none is."""

from collections.abc import Iterator

from dsv4lab import verdicts
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Conclusion, Sentence, clip, joined, say
from dsv4lab.experiments.locate import observations
from dsv4lab.experiments.locate.examining import Asked, Located
from dsv4lab.experiments.locate.observations import Reading, about
from dsv4lab.experiments.locate.records import (
    AS_LAUNCHED,
    EAGER,
    OBSERVED,
    LocateRecord,
    dropped_entries,
    lacking,
    shows_a_fault,
    unseen,
)
from dsv4lab.server import engines, patching
from dsv4lab.verdicts import Check

CONDITIONS = {"prefill": say("the prefill"), "decode": say("decoding")}
NOT_A_NUMBER = 1000  # the distance that the observer logs for it


def conclude(result: Located) -> Conclusion:
    """Its facts are the `findings`, the first of which is named."""
    guilty = result.guilty
    findings = observations.off(guilty["observation"]) if guilty else []
    faults = list(_faults(result))
    checks = [Check.fact(say("the server"), not faults), *map(_check_of, result.rounds)]
    checks += [*result.left_out, *_earlier_faults(result)]
    if faults:  # the work ended there, as it was meant to
        checks = [check for check in checks if check.fault]
    lines = faults or list(_what_held(result, verdicts.decide(checks)))

    python = engines.find(result.lab.profile.engine)
    if gpu := engines.describe(python).get("emulated") if python else None:
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=gpu))
    asked = [record["id"] for record in result.records]
    facts = {"findings": findings, "served": result.served, "asked": asked}
    return Conclusion(lines, checks=checks, headlines=[("Operators", lines[0])], facts=facts)


def _faults(result: Located) -> Iterator[Sentence]:
    guilty = result.guilty
    if guilty:
        yield from _naming(guilty, _name_of(guilty, result))
    for record in result.observed:
        if "crash" in record["observation"]:
            place, layer = record["observation"]["crash"]
            yield say("The engine crashed in {place}, in layer {layer}.", place=place, layer=layer)
    if result.failure:
        diagnosis = result.failure["diagnosis"]
        yield say(
            "The server failed ({kind}). {what} {evidence} {fix}",
            kind=diagnosis["kind"],
            what=result.failure["what"],
            evidence=" ".join(diagnosis["evidence"][-3:]),
            fix=diagnosis["fix"] or "",
        )
    elif failed := next(filter(server_fault, result.records), None):
        yield say(
            "The server failed on {round}: {error}",
            round=_name_of(failed, result),
            error=clip(failed["error"] or "", 300),
        )
    if not guilty:
        yield from _wrong_with_no_operator(result)
    if not result.lab.profile.engine.ignore_preflight:
        yield from (defect.sentence for defect in patching.known_defects(result.lab.profile))


def _name_of(record: LocateRecord, result: Located) -> Sentence:
    return next(each.round.name for each in result.rounds if each.round.name == record["round"])


def _naming(record: LocateRecord, round: Sentence) -> Iterator[Sentence]:
    observation = record["observation"]
    first, *others = observations.off(observation)
    yield say(
        "The first operator that is off is {id}, {operator}: layer {layer}, in {condition}, from "
        "token {token:,}.",
        id=first["operator"],
        operator=about(first["operator"]),
        layer=first["layer"],
        condition=CONDITIONS[first["condition"]],
        token=first["token"] or 0,
    )
    yield _how_far(first)
    share = first["off"] / first["tokens"]
    yield say(
        "That showed in {round}, for {share:.0%} of the tokens compared.", round=round, share=share
    )
    if first["operator"] == "cache_reader" and "misread" in observation:
        written, read = (", ".join(forms) for forms in observation["misread"])
        yield say(
            "The caches (the window's first) were written as {written}, and are read as {read}. "
            "Either the writer or the reader has the wrong kind of FP8.",
            written=written,
            read=read,
        )
    yield from _spread(first, others)
    if record["outcome"] == "pass":
        yield say("The answers of that round were right all the same.")


def _how_far(reading: Reading) -> Sentence:
    if reading["operator"] == "cache_contents":
        return say("An entry that it reads was overwritten, or was never written.")
    if reading["distance"] >= NOT_A_NUMBER:
        return say("Its result holds NaN, or is of another magnitude than its float32 reference.")
    return say(
        "Its distance from its float32 reference is up to {distance:.2g}. The limit is {limit:g}.",
        distance=reading["distance"],
        limit=reading["limit"],
    )


def _spread(first: Reading, others: list[Reading]) -> Iterator[Sentence]:
    same = [each for each in (first, *others) if each["operator"] == first["operator"]]
    layers = {each["layer"] for each in same}
    conditions = [CONDITIONS[name] for name in CONDITIONS if name in {e["condition"] for e in same}]
    if len(same) > 1:
        yield say(
            "Layers in which it is off: {count}, in {conditions}.",
            count=len(layers),
            conditions=joined(conditions, "{first} and {second}"),
        )
    names = list(dict.fromkeys(e["operator"] for e in others if e["operator"] != first["operator"]))
    if names:
        yield say("Also off, later: {operators}.", operators=", ".join(names))


def _wrong_with_no_operator(result: Located) -> Iterator[Sentence]:
    for way in (OBSERVED, EAGER, AS_LAUNCHED):
        for asked in result.rounds:
            record = asked.records.get(way)
            if record and record["outcome"] == "wrong":
                yield from _explaining(asked, record, result)
                return


def _explaining(asked: Asked, record: LocateRecord, result: Located) -> Iterator[Sentence]:
    answer = next(each for each in record["answers"] if each["is_right"] is False)
    yield say(
        "In {round}, an answer or its logprobs are wrong. It reads {answer}.",
        round=asked.round.name,
        answer=repr(clip(answer["text"], 120)),
    )
    if any(unseen(each) for each in result.observed):
        return  # nothing can be said of the operators
    if record["way"] == OBSERVED:
        yield say(
            "No operator is beyond its limit. Suspect what the references share or do not see: "
            "the checkpoint and its config, the prompt's template, the sampler, the scheduler's "
            "choice of blocks, or a small error in many places. The model itself may be wrong too."
        )
    elif record["way"] == AS_LAUNCHED and EAGER in asked.records:
        yield say(
            "The fault goes away under observation, and also with enforce-eager alone. Suspect a "
            "graph, torch.compile or a fused layer, unless it shows only now and then."
        )
    else:
        yield say(
            "The fault goes away under observation, which waits for the GPU after each operator. "
            "Suspect a race or memory that is not initialised, unless it shows only now and then."
        )


def _check_of(asked: Asked) -> Check:
    name = asked.round.name
    records = list(asked.records.values())
    observed = asked.records.get(OBSERVED)
    if not observed:
        return Check.not_made(name, say("An earlier round ended the work."))
    has_fault = any(map(shows_a_fault, records))
    missing = None if has_fault else _missing(asked, observed)
    return Check.on(name, records, judged=len(records), fault=has_fault, missing=missing or "")


def _earlier_faults(result: Located) -> Iterator[Check]:
    """Other requests mend nothing: a fault of these servers stands until it is asked for again."""
    servers = [record.get("settings") for record in result.records]
    asked = {(record["bodies"], record["after"]) for record in result.records}
    stored = result.lab.run.records.last_attempts("locate", result.lab.stage)
    by_requests = {
        (record["bodies"], record["after"], record["way"]): record
        for record in sorted(stored, key=lambda each: each["time"])
        if record.get("settings") in servers and (record["bodies"], record["after"]) not in asked
    }
    if any(map(shows_a_fault, by_requests.values())):
        why = say(
            "With other requests, this server failed in this run. Go back to those, or open the "
            'lab with run="new".'
        )
        yield Check.not_made(say("an earlier failure"), why)


def _missing(asked: Asked, observed: LocateRecord) -> Sentence | None:
    """What keeps a round from passing, though nothing in it was wrong."""
    for record in asked.records.values():
        if why := lacking(record):
            return why
    launched = asked.records.get(AS_LAUNCHED)
    if not launched:
        return say("It was not asked without the observer.")
    is_judged = launched["outcome"] == observed["outcome"] == "pass"
    if not is_judged and launched["replies"] != observed["replies"]:
        return say(
            'Its answer changes under observation, and nothing says which is right. Add "expected" '
            "to the request."
        )
    return None


def _what_held(result: Located, verdict: verdicts.Verdict) -> Iterator[Sentence]:
    if verdict != verdicts.PASSED:
        yield say("No operator was found to be off, and not all could be examined.")
        return
    readings = [each for record in result.observed for each in record["observation"]["readings"]]
    nearest = max(readings, key=lambda each: each["distance"] / each["limit"])
    yield say(
        "No operator is off: {operators} kinds were compared, on {tokens:,} tokens.",
        operators=len({each["operator"] for each in readings}),
        tokens=sum(record["observation"]["tokens"] for record in result.observed),
    )
    yield say(
        "The nearest to its limit is {operator}, at {distance:.2g} of {limit:g}.",
        operator=about(nearest["operator"]),
        distance=nearest["distance"],
        limit=nearest["limit"],
    )
    if all(record["outcome"] == "pass" for record in result.records):
        yield say("The answers were right, with the observer and without it.")
    else:
        yield say(
            'The answers were the same without the observer. Those with no "expected" were judged '
            "by their form alone."
        )
    if not any(map(dropped_entries, result.observed)):
        yield say("No prompt was long enough for the indexer to drop an entry.")
    if not any(each["condition"] == "decode" for each in readings):
        yield say("No answer was long enough for a step of decoding.")
    for condition, words in CONDITIONS.items():
        if _has_an_idle_compressor(result, condition):
            yield say("In {condition}, some compressors completed no entry.", condition=words)


def _has_an_idle_compressor(result: Located, condition: str) -> bool:
    """Whether, on the first server, a layer's compressor ran and had nothing to write."""
    layers: dict[str, set[int]] = {"compressor_state": set(), "compressor": set()}
    for record in result.observed:
        if record.get("settings") != result.observed[0].get("settings"):
            continue
        for reading in record["observation"]["readings"]:
            if reading["condition"] == condition and reading["operator"] in layers:
                layers[reading["operator"]].add(reading["layer"])
    return layers["compressor_state"] > layers["compressor"]
