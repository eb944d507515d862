"""The canary: does this GPU, image, patches and flags compute DeepSeek-V4 correctly?

This module reads its answers: which part is suspect, what to try, and what was not seen.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dsv4lab import display, files
from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, Sentence, clip, lengths_label, say, tokens_label
from dsv4lab.experiments import Experiment, Figure, Json, Lab, Profile, not_ours, stats
from dsv4lab.experiments.canary import needles
from dsv4lab.experiments.canary.needles import ALONE, CACHED, LOW, LOW_TOPK, TOGETHER, Check, Result
from dsv4lab.frames import Frame, to_frame
from dsv4lab.records import CanaryRecord
from dsv4lab.server import engines, fitting, patching

examine, serving = needles.examine, needles.serving
# vLLM 0.20.1's top-k for CUDA misreads a batch's padded scores. A multiple of this has no padding.
PADDED_ROW_TOKENS = 1024
PARTS = files.data_beside(__file__, "parts.yaml")
TEXT = files.data_beside(__file__, "sentences.yaml")


class Finding(NamedTuple):
    """Something that is wrong. Only the first failure names a part."""

    check: str
    lines: list[Sentence]
    part: str | None = None


def table(result: Result) -> Frame:
    """A row for each way of asking."""
    return to_frame(
        {
            "check": say(check.name),
            "lengths": lengths_label(check.lengths),
            "index_topk": check.records[0]["index_topk"],
            "keys_found": check.found,
            "keys_asked": len(check.records),
            "prefill_error": check.prefill_error,
            "decode_error": check.decode_error,
            "status": "passed" if check.passed else "failed",
        }
        for check in needles.grouped(result.records)
    )


def listing(result: Result) -> Frame:
    """A row for each needle."""
    rows = [
        {**r, "check": say(r["check"]), "expected": r["key"], "top5_error": needles.top5_error([r])}
        for r in result.records
    ]
    names = ("index_topk", "prompt_tokens", "cached_tokens", "answer", "outcome", "error")
    return to_frame(rows, "check", "expected", *names, "top5_error")


@display.drawing
def errors_figure(records: list[CanaryRecord]) -> Figure | None:
    """Draw how far each answer lies from the reference."""
    if not (judged := [record for record in records if record["step_errors"]]):
        return None
    lengths = sorted({record["target_tokens"] for record in judged})
    ways = list(dict.fromkeys(record["check"] for record in judged))
    figure, (axes,) = display.panels(1, 7)

    def draw(chosen: list[CanaryRecord], **look: Any) -> None:
        shifts = {way: 0.15 * (index - (len(ways) - 1) / 2) for index, way in enumerate(ways)}
        places = [lengths.index(r["target_tokens"]) + shifts[r["check"]] for r in chosen]
        axes.plot(places, [max(needles.top5_error([r]) or 0, 0.01) for r in chosen], ls="", **look)

    for index, way in enumerate(ways):
        own = [record for record in judged if record["check"] == way]
        draw(own, label=way, alpha=0.7, **display.line_style(index))
    if missed := [record for record in judged if record["outcome"] != "pass"]:
        draw(missed, label="key missed", marker="x", color="black", markersize=9)
    axes.axhline(needles.TOLERANCE, color=display.RED, ls="--", label="limit of a check's mean")
    axes.set(xlabel="Prompt tokens", ylabel="Top-5 logprob error", yscale="log", ylim=(0.008, 15))
    axes.set_xticks(range(len(lengths)), map(tokens_label, lengths))
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def show(lab: Lab, result: Result) -> None:
    """Show the errors and the checks, and keep them for the report."""
    lab.figure("errors", "Distance from the reference", errors_figure(result.records))
    lab.table("checks", "Checks", table(result))
    lab.table("needles", "Every needle", listing(result), folded=True)


def _suspect(first: Check, every: list[Check]) -> str | None:
    """The part to suspect, from the simplest check that failed. None if no part stands out."""
    if first.name in (CACHED, TOGETHER):
        return "prefix cache" if first.name == CACHED else "batching"
    if not first.selects:
        return "decode" if first.starts_well else "prefill"
    if first.name == LOW:
        return "indexer"
    if not any(check.passed for check in every if check.name == ALONE):
        return None
    return "indexer in decode" if first.starts_well else "indexer"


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
    settings = [f"engine.flags.{flag}={str(value).lower()}" for flag, value in changes.items()]
    yield say(part["suspicion"])
    lists = {"needed": needed, "review": review, "built": built, "settings": settings}
    for lead, names in lists.items():
        if names:
            yield say("{lead} {names}.", lead=say(TEXT[lead]), names=", ".join(names))


def _wrong(check: Check) -> Sentence:
    facts: Json = {"check": say(TEXT[check.name]), "lengths": lengths_label(check.lengths)}
    facts.update(found=check.found, asked=len(check.records))
    facts.update(error=check.mean_error, first=check.prefill_error or 0.0, worst=check.worst_error)
    return say(TEXT["wrong"], **facts)


def findings(result: Result) -> Iterator[Finding]:
    """Everything that is wrong, the most basic first."""
    if failure := result.failure:
        diagnosis = failure["diagnosis"]
        facts = {"kind": diagnosis["kind"], "what": failure["what"], "fix": diagnosis["fix"] or ""}
        evidence = " ".join(diagnosis["evidence"][-3:])
        yield Finding("server", [say(TEXT["server_failed"], evidence=evidence, **facts)])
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
    every = needles.grouped(answered)
    if failed := [check for check in every if not check.passed]:
        part = _suspect(failed[0], every)
        advice = _advice(part, serving(result.lab).profile) if part else ()
        yield Finding(failed[0].name, [_wrong(failed[0]), say(TEXT["rounding"]), *advice], part)
        yield from (Finding(check.name, [_wrong(check)]) for check in failed[1:])


def not_covered(result: Result) -> Iterator[Sentence]:
    """List what the verdict does not cover, because it was left out or could not be tried."""
    profile, every = result.lab.profile, needles.grouped(result.records)
    names = {check.name for check in every}
    overrides = [f"config.json's {key}" for key in profile.model.overrides]
    if left_out := ", ".join([*fitting.left_out(profile), *overrides]):
        yield say("Not covered, since they were left out: {names}.", names=left_out)
    if result.failure:
        return
    if (size := profile.canary.size) != "full":
        yield say("Not covered: the real widths, since canary.size is {size}.", size=size)
    if not any(check.selects for check in every if check.name == ALONE):
        yield say("Not covered: prompts beyond 2,048 tokens.")
    if not any(hit_cache(r) for r in result.records if r["check"] == CACHED):
        yield say("Not covered: the prefix cache, which served no prompt.")
    if TOGETHER not in names or profile.engine.flags.get("max-num-seqs") == 1:
        yield say("Not covered: requests in one batch.")
    if refused := result.low_topk_refused:
        text = "Not covered: index_topk {topk}, with which the server failed ({kind}). {what}"
        yield say(text, topk=LOW_TOPK, kind=refused["diagnosis"]["kind"], what=refused["what"])
    elif LOW not in names:
        yield say("Not covered: index_topk {topk}, which was not started.", topk=LOW_TOPK)


def conclude(result: Result) -> Conclusion:
    """Give the verdict. Its facts are what `dsv4lab canary --json` prints."""
    found, gaps = list(findings(result)), list(not_covered(result))
    counts = {"found": stats.Cell(result.records).passed, "asked": len(result.records)}
    error = needles.top5_error(result.records)
    if found:
        lines = [say("The canary fails."), *(line for each in found for line in each.lines)]
        if result.lab.profile.canary.required and "command" not in result.lab.run.read():
            lines.append(say("To go on all the same, pass --force."))
    else:
        lines = [say(TEXT["passes"], error=error or 0.0, **counts), say(TEXT["unseen"])]
    python = engines.find(result.lab.profile.engine)
    if emulated := python and engines.describe(python).get("emulated"):
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=emulated))
    listed = [{"check": f.check, "part": f.part, "message": " ".join(f.lines)} for f in found]
    facts = {"needles": counts, "top5_error": error, "findings": listed, "not_covered": gaps}
    badge = {"name": "canary", "status": "failed" if found else "passed"}
    return Conclusion(lines, gaps, not found, [badge], facts=facts)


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
