"""Serves the canary with the profile's own engine, and asks its needles in each way."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from dsv4lab.errors import BadInput, Failed
from dsv4lab.files import Json
from dsv4lab.lab import Lab, capture
from dsv4lab.prepare import download
from dsv4lab.probes.target import Target
from dsv4lab.serving import fitting, patching
from dsv4lab.serving.diagnosis import Diagnosis
from dsv4lab.serving.launch import ServerFailed
from dsv4lab.studies.canary import needles
from dsv4lab.studies.canary.checks import ALONE, CACHED, LOW, TOGETHER, grouped
from dsv4lab.studies.canary.needles import LOW_TOPK, OWN_TOPK, Needle


@dataclass
class Result:
    lab: Lab  # with the profile's own settings
    records: list[Json] = field(default_factory=list)
    failure: Json | None = None  # of a server that did not start, or was lost
    low_topk_refused: Json | None = None  # of a second start that failed


def serving(lab: Lab, topk: int = OWN_TOPK) -> Lab:
    """The profile's engine, patches, environment and flags, with the canary as the model."""
    model = fitting.canary_model(lab.profile)
    changes = fitting.canary_engine(lab.profile) | {
        "model": {"source": model.source, "id": model.id, "overrides": {}},
        "model.overrides.index_topk": topk,
        "engine.flags.enable-prompt-tokens-details": True,  # tells a cached answer from a cold one
        "engine.max_restarts": 0,  # a crash is a finding
        "topk_sweep.values": [],
        "negative_cases": {},
    }
    # Some kernels refuse so low a value, which says nothing against the profile's own.
    return replace(lab.at(changes, planned=topk == LOW_TOPK), verbose=lab.verbose)


def examine(lab: Lab) -> Result:
    """It takes one start of the server, and a second one if all is well so far."""
    settings, first, result = lab.profile.canary, serving(lab), Result(lab)
    longest = min(settings.longest, lab.profile.engine.max_model_len or settings.longest)
    chosen = needles.chosen(longest, settings.needles)
    if not chosen:
        raise BadInput(f"No needle of the canary fits in max-model-len {longest}.")
    try:
        _prepare(first)
        target = first.target(observe=lab.observe)
        for needle in chosen:
            for check in (ALONE, CACHED):
                result.records.append(needles.ask(target, needle, OWN_TOPK, check, salt=ALONE))
        _together(target, chosen, OWN_TOPK, TOGETHER, result)
        if settings.low_topk and all(check.passed for check in grouped(result.records)):
            _at_low_topk(lab, chosen, result)
    except ServerFailed as error:
        result.failure = capture(error)
    finally:
        lab.release()
    return result


def _prepare(lab: Lab) -> None:
    """The canary comes before the stages that would do this."""
    if lab.profile.engine.launcher == "native":
        patching.require(lab.profile)
        try:
            patching.build(lab.profile)
        except Failed as error:
            raise ServerFailed(str(error), Diagnosis("patches_not_built")) from None
    download.fetch(lab.profile.model)


def _at_low_topk(lab: Lab, chosen: list[Needle], result: Result) -> None:
    target, before = serving(lab, LOW_TOPK).target(observe=lab.observe), len(result.records)
    try:
        _together(target, chosen, LOW_TOPK, LOW, result)
    except ServerFailed as error:
        if len(result.records) > before:
            raise
        result.low_topk_refused = capture(error)


def _together(target: Target, chosen: list[Needle], topk: int, check: str, result: Result) -> None:
    """All at once. If some get no answer, the server is looked at once, after all have ended."""
    if len(chosen) < 2 and check == TOGETHER:
        return
    if not all(target.stored("canary", needles.question(n, topk, check)) for n in chosen):
        target.endpoint.models()  # starts the server before any thread needs it
    patient = replace(target, recover=lambda record: False)
    with ThreadPoolExecutor(len(chosen)) as pool:
        records = list(pool.map(lambda n: needles.ask(patient, n, topk, check, check), chosen))
    result.records += records
    for record in [record for record in records if record["error"]][:1]:
        target.recover(record)
