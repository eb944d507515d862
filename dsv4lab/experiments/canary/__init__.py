"""The canary: does this GPU, image, patches and flags compute DeepSeek-V4 correctly?

This module reads its answers: which part is suspect, what to try, and what was not seen.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dsv4lab import files
from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, Sentence, clip, lengths_label, say
from dsv4lab.experiments import Experiment, Json, Profile, not_ours, stats
from dsv4lab.experiments.canary import checks, exhibits, probes, starts
from dsv4lab.experiments.canary.asking import ALONE, CACHED, DRAFTED, FAR, LOW, NEAR, TOGETHER
from dsv4lab.experiments.canary.checks import Check, NeedleCheck, ProbeCheck
from dsv4lab.experiments.canary.exhibits import gib_label
from dsv4lab.experiments.canary.needles import LOW_TOPK
from dsv4lab.experiments.canary.starts import Result
from dsv4lab.records import CanaryRecord
from dsv4lab.server import engines, fitting, patching

examine, serving = starts.examine, starts.serving
show, table, readings, listing = exhibits.show, exhibits.table, exhibits.readings, exhibits.listing
# vLLM 0.20.1's top-k for CUDA misreads a batch's padded scores. A multiple of this has no padding.
PADDED_ROW_TOKENS = 1024
END_OF_32_BITS = 2 << 30
PARTS = files.data_beside(__file__, "parts.yaml")
TEXT = files.data_beside(__file__, "sentences.yaml")
# Each of these ways of asking adds one thing to those before it.
ADDED_PARTS = {
    CACHED: "prefix cache",
    TOGETHER: "batching",
    LOW: "indexer",
    NEAR: "cache layout",
    FAR: "far blocks",
    DRAFTED: "speculation",
}


class Finding(NamedTuple):
    """Something that is wrong. Only the first failure names a part."""

    check: str
    lines: list[Sentence]
    part: str | None = None


def _suspect(first: Check, every: list[Check]) -> str | None:
    """The part to suspect, from the simplest check that failed. None if no part stands out."""
    if first.name in ADDED_PARTS:
        return ADDED_PARTS[first.name]
    if isinstance(first, ProbeCheck):
        return str(probes.KINDS[first.token]["part"])
    if not first.selects:
        return "decode" if first.starts_well else "prefill"
    alone = [check for check in every if check.name == ALONE and isinstance(check, NeedleCheck)]
    if not any(check.passed for check in alone):
        return None
    return "indexer in decode" if first.starts_well else "indexer"


def _typed(value: object) -> str:
    return "null" if value is None else str(value).lower()


def _advice(name: str, profile: Profile) -> Iterator[Sentence]:
    """Why a part is suspect, and the patches and flags to try."""
    part, survey, flags = PARTS[name], patching.plan(profile), profile.engine.flags
    built = [id for id in part["patches"] if survey and id in survey.built]
    unbuilt = [id for id in part["patches"] if id not in built]
    needed = [id for id in unbuilt if survey and survey.findings[id].status == "needed"]
    review = [id for id in unbuilt if survey and survey.findings[id].status == "review"]
    changes = {flag: value for flag, value in part["flags"].items() if flags.get(flag) != value}
    length = profile.engine.max_model_len or 0
    if name == "batching" and length % PADDED_ROW_TOKENS:
        changes = {"max-model-len": length + -length % PADDED_ROW_TOKENS} | changes
    settings = [f"engine.flags.{flag}={_typed(value)}" for flag, value in changes.items()]
    yield say(part["suspicion"])
    lists = {"needed": needed, "review": review, "built": built, "settings": settings}
    for lead, names in lists.items():
        if names:
            yield say("{lead} {names}.", lead=say(TEXT[lead]), names=", ".join(names))


def _wrong(check: Check) -> Sentence:
    distance = {"distance": gib_label(check.records[0]["distance"])} if check.name == FAR else {}
    way = say(TEXT[check.name], **distance)
    if isinstance(check, ProbeCheck):
        about = say(probes.KINDS[check.token]["about"])
        values = ", ".join(f"{reading:.2f}" for reading in check.records[0]["readings"])
        return say(TEXT["misreading"], check=way, probe=about, readings=values)
    facts: Json = {"check": way, "lengths": lengths_label(check.lengths)}
    facts.update(found=check.found, asked=len(check.records))
    facts.update(error=check.mean_error, first=check.prefill_error or 0.0, worst=check.worst_error)
    return say(TEXT["wrong"], **facts)


def findings(result: Result) -> Iterator[Finding]:
    """Everything that is wrong, the most basic first."""
    if failure := result.failure:
        diagnosis = failure["diagnosis"]
        facts = {"kind": diagnosis["kind"], "what": failure["what"], "fix": diagnosis["fix"] or ""}
        evidence = " ".join(diagnosis["evidence"][-3:])
        lines = [say(TEXT["server_failed"], evidence=evidence, **facts)]
        part = ADDED_PARTS[FAR] if result.lost_at_bytes else None
        if part:
            lines.append(say(TEXT["lost_far"], distance=gib_label(result.lost_at_bytes)))
            lines += _advice(part, result.lab.profile)
        yield Finding("server", lines, part)
    answered = [record for record in result.records if not record["error"]]
    if errors := [error for record in result.records if (error := record["error"])]:
        line = say(TEXT["no_answer"], count=len(errors), error=clip(errors[0], 300))
        yield Finding("answers", [line])
    if not all(record["step_errors"] for record in answered):
        yield Finding("logprobs", [say(TEXT["no_logprobs"])])
        return
    if misread := [r for r in answered if r["prompt_tokens"] != r["expected_tokens"]]:
        expected, served = misread[0]["expected_tokens"], str(misread[0]["prompt_tokens"])
        line = say(TEXT["misread"], expected=expected, served=served)
        yield Finding("tokens", [line], "tokenizer")
        return
    yield from _failed_checks(result, answered)
    if misplaced := checks.misplaced(answered):
        farthest = gib_label(max(result.lab.profile.canary.distances))
        yield Finding(misplaced[0]["check"], [say(TEXT["misplaced"], distance=farthest)])
    if checks.lacks_drafts(answered):
        yield Finding(DRAFTED, [say(TEXT["no_drafts"])])


def _failed_checks(result: Result, answered: list[CanaryRecord]) -> Iterator[Finding]:
    every = checks.grouped(answered)
    failed = [check for check in every if not check.passed]
    if not failed:
        return
    first, part = failed[0], _suspect(failed[0], every)
    lines = [_wrong(first)]
    if isinstance(first, NeedleCheck):
        lines.append(say(TEXT["rounding"]))
    if part:
        lines += _advice(part, result.lab.profile)
    yield Finding(first.name, lines, part)
    yield from (Finding(check.name, [_wrong(check)]) for check in failed[1:])


def not_covered(result: Result) -> Iterator[Sentence]:
    """List what the verdict does not cover, because it was left out or could not be tried."""
    profile, every = result.lab.profile, checks.grouped(result.records)
    names = {check.name for check in every}
    overrides = [f"config.json's {key}" for key in profile.model.overrides]
    if left_out := ", ".join([*fitting.left_out(profile), *overrides]):
        yield say("Not covered, since they were left out: {names}.", names=left_out)
    if result.failure:
        return
    if (size := profile.canary.size) != "full":
        yield say("Not covered: the real widths, since canary.size is {size}.", size=size)
    if not any(isinstance(c, NeedleCheck) and c.selects for c in every if c.name == ALONE):
        yield say("Not covered: prompts beyond 2,048 tokens.")
    if not any(record.get("probe") == probes.INDEXER for record in result.records):
        yield say("Not covered: the scales of the indexer's keys.")
    if not any(hit_cache(r) for r in result.records if r["check"] == CACHED):
        yield say("Not covered: the prefix cache, which served no prompt.")
    if TOGETHER not in names or profile.engine.flags.get("max-num-seqs") == 1:
        yield say("Not covered: requests in one batch.")
    if refused := result.low_topk_refused:
        text = "Not covered: index_topk {topk}, with which the server failed ({kind}). {what}"
        yield say(text, topk=LOW_TOPK, kind=refused["diagnosis"]["kind"], what=refused["what"])
    elif LOW not in names:
        yield say("Not covered: index_topk {topk}, which was not started.", topk=LOW_TOPK)
    if not any(record.get("distance", 0) >= END_OF_32_BITS for record in result.records):
        yield say("Not covered: blocks beyond 2 GiB of the KV pool, where 32-bit offsets end.")
    elif size == "tiny":
        yield say("Not covered: the real cache layout, since canary.size is tiny.")
    if fitting.canary_can_speculate(profile) and DRAFTED not in names:
        yield say("Not covered: speculation, which was not started.")


def conclude(result: Result) -> Conclusion:
    """Give the verdict. Its facts are what `dsv4lab canary --json` prints."""
    records, needled = result.records, checks.of_needles(result.records)
    found, gaps = list(findings(result)), list(not_covered(result))
    defects = [defect.sentence for defect in patching.known_defects(result.lab.profile)]
    forced = result.lab.profile.engine.ignore_preflight
    if defects and not forced:
        # The launch would be refused, and by then the weights would have been downloaded.
        found.append(Finding("known defects", defects))
    counts = {"found": stats.Cell(needled).passed, "asked": len(needled)}
    probed = [record for record in records if "probe" in record]
    probe_counts = {"right": stats.Cell(probed).passed, "asked": len(probed)}
    error, reached = checks.top5_error(records), result.reached_bytes
    if found:
        lines = [say("The canary fails."), *(line for each in found for line in each.lines)]
        if result.lab.profile.canary.required and "command" not in result.lab.run.read():
            lines.append(say("To go on all the same, pass --force."))
    else:
        lines = [say(TEXT["passes"], error=error or 0.0, **counts)]
        lines.append(say(TEXT["probes_pass"], **probe_counts))
        if reached:
            lines.append(say(TEXT["reached"], distance=gib_label(reached)))
        if any(record["check"] == DRAFTED for record in records):
            lines.append(say(TEXT["same_with_drafts"]))
        lines.append(say(TEXT["unseen"]))
    python = engines.find(result.lab.profile.engine)
    if emulated := python and engines.describe(python).get("emulated"):
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=emulated))
    listed = [{"check": f.check, "part": f.part, "message": " ".join(f.lines)} for f in found]
    facts = {
        "needles": counts,
        "top5_error": error,
        "probes": probe_counts,
        "reached_bytes": reached,
        "findings": listed,
        "defects": defects,
        "not_covered": gaps,
    }
    badge = {"name": "canary", "status": "failed" if found else "passed"}
    warnings = [*defects, *gaps] if forced else gaps
    return Conclusion(lines, warnings, not found, [badge], facts=facts)


def skip_reason(profile: Profile) -> str | None:
    if not profile.canary.enabled:
        return "The profile does not set canary.enabled."
    if engines.is_vllm(profile) and (profile.engine.python or not profile.engine.install):
        return None
    return not_ours(profile) or "The canary needs a vLLM for a GPU."


Experiment(
    "01b",
    "canary",
    "Canary",
    skip_reason,
    default_profile="dsw",
    blocks=lambda profile: profile.canary.required,
    blocks_a_resume=True,
    place=60,
).register()
