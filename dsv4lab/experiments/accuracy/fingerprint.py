"""Takes a fingerprint: a model's likeliest tokens on fixed text.

Every text is asked twice, alone and among other streams. The gap between the two is the noise
that a run has with itself.
"""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import cast, get_args

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.client import background, logprobs, prompts
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import REFUSED, server_fault
from dsv4lab.conclusion import Sentence, clip, say, tokens_label
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.experiments import stats
from dsv4lab.experiments.accuracy.comparing import Fingerprint, Item, Trace, compare, noise
from dsv4lab.experiments.accuracy.records import Asking, FingerprintRecord
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.lab import Lab
from dsv4lab.runs import find_run
from dsv4lab.server import launcher, provenance

__all__ = ["FILE", "TEXTS", "Fingerprint", "compare", "load", "noise", "take"]

TEXTS: dict[str, str] = files.data_beside(__file__, "texts.yaml")
FILE = "fingerprint.json"
SHORT = "short"  # the `length` of the texts as they are
SHORT_DECODE_TOKENS = 32
LONG_DECODE_TOKENS = 16
BYTES_PER_TOKEN = 3.8  # fewer than any usual tokenizer gives, so that a text stays within a length
BUSY_STREAMS = 4


def take(lab: Lab) -> Fingerprint | None:
    """Take the fingerprint, and write it into the run. None if the server gives no logprobs."""
    records = ask(lab)
    last = records[-1]
    if has_no_logprobs(records):
        return None
    if is_usable(last):
        return keep(lab, records)
    if is_lost(last):
        raise Failed(why_unusable(last))
    raise NotJudged(why_unusable(last))


def load(name: str | Path) -> Fingerprint:
    """The fingerprint in a file, or that of a run."""
    path = files.expand(name)
    if not (path.is_file() or path.suffix == ".json"):
        path = find_run(name).path / FILE
        if not path.exists():
            raise BadInput(f"The run {name} has no fingerprint. Run the accuracy notebook on it.")
    complaint = "is no fingerprint that this release can read"
    return files.read_as(Fingerprint.model_validate, path, complaint)


def texts(lengths: list[int]) -> Iterator[tuple[str, str]]:
    """Each length's label and text. A long one ends by starting again what stood far before it."""
    for text in TEXTS.values():
        yield SHORT, text
    filler = prompts.generated_filler("en", 0)
    opening = f"{TEXTS['prose']} ...\n\n{TEXTS['sums']} ..."
    endings = [
        " ".join(TEXTS[name].split()[:words]) for words in (4, 24) for name in ("prose", "sums")
    ]
    endings += ["In short,", "Next morning"]
    for length in lengths:
        filler_bytes = max(int(length * BYTES_PER_TOKEN) - len(opening) - 400, 0)
        middle = filler.piece(0, filler.sentence_start(filler_bytes, 200))
        for ending in endings:
            yield tokens_label(length), f"{opening}\n\n{middle}\n\n{ending}"


def ask(lab: Lab, baseline: Fingerprint | None = None) -> list[FingerprintRecord]:
    """Ask every text alone and among other streams. It stops after a record that is no use."""
    lengths = AccuracySettings.of(lab.profile).lengths
    limit = lab.profile.engine.max_model_len
    if not (limit and launcher.of(lab.profile).starts_server):
        limit = lab.endpoint.max_model_len
    if limit and max(lengths, default=0) > limit:
        raise BadInput(f"accuracy.lengths is over this server's limit of {limit:,} tokens.")
    salt = secrets.token_hex(8)  # no earlier fingerprint's prompt is found in the prefix cache
    records = []
    for asking in get_args(Asking):
        for length, text in texts(lengths):
            in_baseline = baseline.items.get(files.digest(text)) if baseline else None
            records.append(_ask_text(lab, length, text, asking, salt, in_baseline))
            if not is_usable(records[-1]):
                return records
    return records


def _ask_text(
    lab: Lab, length: str, text: str, asking: Asking, salt: str, baseline: Item | None
) -> FingerprintRecord:
    def send(endpoint: Endpoint) -> Json:
        streams = BUSY_STREAMS if asking == "busy" else 1
        options: Json = {"salt": f"{salt}-{asking}", "streams": streams}
        if length != SHORT:
            return logprobs.ask(endpoint, text, LONG_DECODE_TOKENS, **options)
        record = logprobs.ask(endpoint, text, SHORT_DECODE_TOKENS, echo=True, **options)
        if record["error"] and not logprobs.is_broken(record):  # it may refuse only the echo
            return logprobs.ask(endpoint, text, SHORT_DECODE_TOKENS, **options)
        return record

    def is_evidence(stored: FingerprintRecord) -> bool:
        """A stored answer that equals the baseline's may be the very one that it was made from."""
        is_the_baseline = baseline is not None and _trace(stored) in (baseline.alone, baseline.busy)
        return background.held(stored) and not is_the_baseline

    question = {"text": files.digest(text), "length": length, "asking": asking}
    return cast(FingerprintRecord, lab.measure("fingerprint", question, send, valid=is_evidence))


def keep(lab: Lab, records: list[FingerprintRecord]) -> Fingerprint:
    """Make the fingerprint, and write it into the run, unless that file is the baseline."""
    taken = of_records(records)
    taken.source = Scrubber()(provenance.source(lab.run, lab.stage, lab.profile))
    path = lab.run.path / FILE
    against = AccuracySettings.of(lab.profile).against
    is_baseline = against and files.expand(against).resolve() == path.resolve()
    if not (is_baseline or lab.backend.differences):  # under other settings it is not the run's own
        files.write(path, taken.model_dump_json())
    return taken


def of_records(records: list[FingerprintRecord]) -> Fingerprint:
    """The fingerprint of those texts that have a usable record of each asking."""
    items = {}
    for (text, length), group in stats.grouped(records, "text", "length").items():
        traces = {record["asking"]: _trace(record) for record in group if is_usable(record)}
        if "alone" in traces and "busy" in traces:
            items[text] = Item(length=length, alone=traces["alone"], busy=traces["busy"])
    return Fingerprint(items=items)


def _trace(record: FingerprintRecord) -> Trace:
    steps = logprobs.steps_of(record)
    written = min(record["completion_tokens"] or SHORT_DECODE_TOKENS, len(steps))
    first_decoded = len(steps) - written + 1
    return Trace(prefill=steps[:first_decoded], decode=steps[first_decoded:])


def is_usable(record: FingerprintRecord) -> bool:
    return bool(record["steps"]) and not record["error"] and background.held(record)


def has_no_logprobs(records: list[FingerprintRecord]) -> bool:
    """Whether the first request came back without logprobs, or was refused for what it asked."""
    return len(records) == 1 and not records[0]["steps"] and not logprobs.is_broken(records[0])


def is_lost(record: FingerprintRecord) -> bool:
    """Whether a request failed by the server's fault. vLLM answers a NaN with HTTP 400."""
    return server_fault(record) or (record["http_status"] in REFUSED and logprobs.is_broken(record))


def why_unusable(record: FingerprintRecord) -> Sentence:
    if record["error"]:
        return say(
            "A {length} text of the fingerprint got no answer: {error}",
            length=record["length"],
            error=clip(record["error"], 300),
        )
    if not record["steps"]:
        return say("A {length} text of the fingerprint got no logprobs.", length=record["length"])
    return background.NOT_HELD
