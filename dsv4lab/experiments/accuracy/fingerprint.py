"""A model's likeliest tokens on fixed text, and whether two such fingerprints differ.

Every text is asked twice, alone and among other streams. The gap between the two is the noise
that a run has with itself.
"""

import itertools
import math
import secrets
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, Literal, NamedTuple

import pydantic

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.privacy import Scrubber
from dsv4lab.client import background, logprobs, prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.logprobs import Step
from dsv4lab.client.reply import REFUSED, server_fault
from dsv4lab.conclusion import Sentence, clip, say, tokens_label
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.experiments import stats
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.lab import Lab
from dsv4lab.runs import find_run
from dsv4lab.server import provenance

TEXTS: dict[str, str] = files.data_beside(__file__, "texts.yaml")
FILE = "fingerprint.json"
SHORT_DECODE_TOKENS, LONG_DECODE_TOKENS = 32, 16
BYTES_PER_TOKEN = 3.8  # fewer than any usual tokenizer gives, so that a text stays within a length
BUSY_STREAMS = 4
NOISE_FACTOR, LEAST_DISTANCE = 3, 0.005
WORST_NOISE = 1.0  # beyond this a server does not agree with itself
IMPOSSIBLE_GAP = 4.0  # between one token's two logprobs
WIDEST_LIMIT = 0.45  # a wider one would hide weights that were rounded to 4 bits
FEWEST_STEPS = 3


class Trace(pydantic.BaseModel):
    """One asking of a text. The first token that is written comes from the prefill."""

    prefill: list[Step]
    decode: list[Step]


class Item(pydantic.BaseModel):
    length: str  # such as "short" or "4K"
    alone: Trace
    busy: Trace


class Fingerprint(pydantic.BaseModel):
    format: Literal[1] = 1
    source: str = ""
    items: dict[str, Item]  # by a hash of the text


class Part(NamedTuple):
    """How far two fingerprints lie apart, at one length, in prefill or in decode."""

    part: str
    steps: int
    distance: float | None
    noise: float
    limit: float
    verdict: str


def texts(lengths: list[int]) -> Iterator[tuple[str, str]]:
    """Each length's label and text. A long one ends by starting again what stood far before it."""
    yield from (("short", text) for text in TEXTS.values())
    filler = prompts.generated_filler("en", 0)
    opening = f"{TEXTS['prose']} ...\n\n{TEXTS['sums']} ..."
    for length in lengths:
        end = filler.sentence_start(max(int(length * BYTES_PER_TOKEN) - len(opening) - 400, 0), 200)
        whole = f"{opening}\n\n{filler.piece(0, end)}\n\n"
        for words in (4, 24):
            for name in ("prose", "sums"):
                yield tokens_label(length), whole + " ".join(TEXTS[name].split()[:words])
        yield from ((tokens_label(length), whole + lead) for lead in ("In short,", "Next morning"))


def _trace(record: Any) -> Trace:
    steps = logprobs.steps_of(record)
    written = min(record["completion_tokens"] or SHORT_DECODE_TOKENS, len(steps))
    first = len(steps) - written + 1
    return Trace(prefill=steps[:first], decode=steps[first:])


def _ask(lab: Lab, length: str, text: str, asking: str, salt: str, old: Item | None) -> Any:
    def send(endpoint: Endpoint) -> Json:
        streams = BUSY_STREAMS if asking == "busy" else 1
        options: Json = {"salt": f"{salt}-{asking}", "streams": streams}
        if length != "short":
            return logprobs.ask(endpoint, text, LONG_DECODE_TOKENS, **options)
        record = logprobs.ask(endpoint, text, SHORT_DECODE_TOKENS, echo=True, **options)
        if record["error"] and not logprobs.is_broken(record):
            return logprobs.ask(endpoint, text, SHORT_DECODE_TOKENS, **options)
        return record

    def is_evidence(stored: Any) -> bool:
        """A stored answer that equals the baseline's may be the very one that it was made from."""
        is_baseline = old is not None and _trace(stored) in (old.alone, old.busy)
        return background.held(stored) and not is_baseline

    question = {"text": files.digest(text), "length": length, "asking": asking}
    return lab.measure("fingerprint", question, send, valid=is_evidence)


def is_usable(record: Any) -> bool:
    return bool(record["steps"]) and not record["error"] and background.held(record)


def ask(lab: Lab, baseline: Fingerprint | None = None) -> list[Any]:
    """Ask every text alone and among other streams. It stops after a record that is no use."""
    limit, lengths = lab.profile.engine.max_model_len, AccuracySettings.of(lab.profile).lengths
    limit = limit if limit and lab.profile.launches else lab.endpoint.max_model_len
    if limit and max(lengths, default=0) > limit:
        raise BadInput(f"accuracy.lengths is over this server's limit of {limit:,} tokens.")
    salt = secrets.token_hex(8)  # no earlier fingerprint's prompt is found in the prefix cache
    records = []
    for asking in ("alone", "busy"):
        for length, text in texts(lengths):
            old = baseline.items.get(files.digest(text)) if baseline else None
            records.append(_ask(lab, length, text, asking, salt, old))
            if not is_usable(records[-1]):
                return records
    return records


def has_no_logprobs(records: list[Any]) -> bool:
    """Whether the first request came back without logprobs, or was refused for what it asked."""
    return len(records) == 1 and not records[0]["steps"] and not logprobs.is_broken(records[0])


def keep(lab: Lab, records: list[Any]) -> Fingerprint:
    """Make the fingerprint, and write it into the run, unless that file is the baseline."""
    taken = of_records(records)
    taken.source = Scrubber()(provenance.source(lab.run, lab.stage, lab.profile))
    path, against = lab.run.path / FILE, AccuracySettings.of(lab.profile).against
    is_baseline = against and files.expand(against).resolve() == path.resolve()
    if not (is_baseline or lab.backend.differences):  # under other settings it is not the run's own
        files.write(path, taken.model_dump_json())
    return taken


def take(lab: Lab) -> Fingerprint | None:
    """Take the fingerprint, and write it into the run. None if the server gives no logprobs."""
    records = ask(lab)
    last = records[-1]
    if has_no_logprobs(records):
        return None
    if is_usable(last):
        return keep(lab, records)
    error = Failed if is_lost(last) else NotJudged
    raise error(why_unusable(last))


def is_lost(record: Any) -> bool:
    """Whether a request failed by the server's fault. vLLM answers a NaN with HTTP 400."""
    return server_fault(record) or (record["http_status"] in REFUSED and logprobs.is_broken(record))


def why_unusable(record: Any) -> Sentence:
    if record["error"]:
        return say(
            "A {length} text of the fingerprint got no answer: {error}",
            length=record["length"],
            error=clip(record["error"], 300),
        )
    if not record["steps"]:
        return say("A {length} text of the fingerprint got no logprobs.", length=record["length"])
    return background.NOT_HELD


def of_records(records: list[Any]) -> Fingerprint:
    items = {}
    for (text, length), group in stats.grouped(records, "text", "length").items():
        if len(traces := {r["asking"]: _trace(r) for r in group if is_usable(r)}) == 2:
            items[text] = Item(length=length, **traces)
    return Fingerprint(items=items)


def load(name: str | Path) -> Fingerprint:
    """The fingerprint in a file, or that of a run."""
    path = files.expand(name)
    if not (path.is_file() or path.suffix == ".json"):
        path = find_run(name).path / FILE
        if not path.exists():
            raise BadInput(f"The run {name} has no fingerprint. Run the accuracy notebook on it.")
    complaint = "is no fingerprint that this release can read"
    return files.read_as(Fingerprint.model_validate, path, complaint)


def _gaps(first: Trace, second: Trace) -> dict[str, list[float]]:
    """The distance at each step, for as long as the two have the same tokens behind them."""
    gaps: dict[str, list[float]] = {"prefill": [], "decode": []}
    # One server may give the prompt's own logprobs, and the other not.
    start = -1 if 1 in (len(first.prefill), len(second.prefill)) else 0
    prefill = list(zip(first.prefill[start:], second.prefill[start:], strict=False))
    if any(a.token != b.token for a, b in prefill[:-1]):  # another tokenizer
        return gaps | {"prefill": [logprobs.LARGEST_GAP] * len(prefill)}
    decode = zip(first.decode, second.decode, strict=False)
    for phase, pairs in (("prefill", prefill), ("decode", decode)):
        for ours, theirs in pairs:
            gaps[phase] += [logprobs.distance(ours, theirs)] if ours.top or theirs.top else []
            if ours.token != theirs.token:
                return gaps
    return gaps


def distances(first: Fingerprint, second: Fingerprint | None = None) -> dict[str, list[float]]:
    """Each step's distance from another fingerprint, or else from itself when busy, by part."""
    found: dict[str, list[float]] = {}
    for text, item in first.items.items():
        if second is None or text in second.items:
            other = second.items[text].alone if second else item.busy
            for phase, gaps in _gaps(item.alone, other).items():
                found.setdefault(f"{item.length} {phase}", []).extend(gaps)
    return found


def impossible_tokens(fingerprint: Fingerprint) -> list[str]:
    """The tokens that one asking wrote, and that the other all but ruled out after the same text.

    One such step is a fault, though it would hardly move a part's mean.
    """
    found = []
    for item in fingerprint.items.values():
        alone, busy = ([*trace.prefill[-1:], *trace.decode] for trace in (item.alone, item.busy))
        parted = [pair for pair in zip(alone, busy, strict=False) if pair[0].token != pair[1].token]
        if not parted:
            continue
        for ours, theirs in itertools.permutations(parted[0]):
            is_known = ours.token in ours.top and len(theirs.top) > 1
            if is_known and ours.token and "\ufffd" not in ours.token:
                at_most = theirs.top.get(ours.token, min(theirs.top.values()))
                if ours.top[ours.token] - at_most > IMPOSSIBLE_GAP:
                    found.append(ours.token)
    return found


def noise(fingerprint: Fingerprint, part: str | None = None) -> float:
    """A run's mean distance from itself. A part has few steps, so the whole's is its least."""
    own = distances(fingerprint)
    whole = [gap for gaps in own.values() for gap in gaps]
    return max(fmean(whole or [logprobs.LARGEST_GAP]), fmean(own.get(part or "") or [0]))


def compare(first: Fingerprint, second: Fingerprint) -> list[Part]:
    """A part has changed when its distance is clearly beyond both runs' noise."""
    parts = []
    for part, gaps in distances(first, second).items():
        own = max(noise(first, part), noise(second, part))
        limit, verdict = max(NOISE_FACTOR * own, LEAST_DISTANCE), stats.TOO_FEW
        if own > WORST_NOISE:
            verdict = stats.UNLIKE
        elif len(gaps) >= FEWEST_STEPS and fmean(gaps) <= limit:
            verdict = stats.SAME if limit <= WIDEST_LIMIT else stats.TOO_FEW
        elif len(gaps) >= FEWEST_STEPS:
            is_clear = fmean(gaps) - 2 * stdev(gaps) / math.sqrt(len(gaps)) > limit
            # A large change soon gives other tokens, and so leaves few steps to compare.
            is_clear = is_clear or median(gaps) > NOISE_FACTOR * limit
            verdict = stats.CHANGED if is_clear else stats.TOO_FEW
        parts.append(Part(part, len(gaps), fmean(gaps) if gaps else None, own, limit, verdict))
    return parts
