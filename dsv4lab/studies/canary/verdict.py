"""What the canary's answers show: which part is suspect, what to try, and what was not seen."""

from __future__ import annotations

from dataclasses import dataclass

from dsv4lab.conclusion import Conclusion, Sentence, lengths_label, say
from dsv4lab.files import Json
from dsv4lab.probes import prefill
from dsv4lab.profile import Profile
from dsv4lab.serving import engines, fitting, patching
from dsv4lab.studies.canary.checks import (
    ALONE,
    CACHED,
    LOW,
    TOGETHER,
    Check,
    grouped,
    keys_found,
    top5_error,
)
from dsv4lab.studies.canary.examining import Result, serving
from dsv4lab.studies.canary.needles import LOW_TOPK

INDEXER_PATCHES = (
    *("indexer_fnuz_writer", "indexer_cache_assert", "topk_fallback", "deterministic_topk"),
    "aiter_64bit_offsets",
)
LAYER_PATCHES = (
    *("sparse_prefill_fallback", "qnorm_rope_insert_fallback", "mhc_fallback", "e8m0_scales"),
    *("fp8_einsum_fallback", "mxfp4_unfused", "bitmatrix_mask", "gemm_tuning_tables"),
)
EAGER, UNFUSED = {"enforce-eager": True}, {"moe-backend": "triton_unfused"}
# vLLM 0.20.1's top-k for CUDA misreads a batch's padded scores. A multiple of this has no padding.
PADDED_ROW_TOKENS = 1024


@dataclass(frozen=True)
class Part:
    """A part of the engine, with the patches that touch it and the flags that go around it."""

    suspicion: Sentence
    patches: tuple[str, ...]
    flags: Json


PARTS = {
    "prefill": Part(
        say("Even the first token is off, so suspect the prefill, or a layer that it shares."),
        LAYER_PATCHES,
        UNFUSED | EAGER,
    ),
    "decode": Part(
        say("The first token is right and later ones are not, so suspect decoding."),
        ("sparse_decode_fallback", "qnorm_rope_insert_fallback"),
        EAGER | {"async-scheduling": False},
    ),
    "indexer": Part(
        say("It goes wrong only once entries have to be dropped, so suspect the indexer."),
        INDEXER_PATCHES,
        {},
    ),
    "indexer in decode": Part(
        say(
            "It goes wrong only once entries have to be dropped, and after the first token, so "
            "suspect the indexer in decoding."
        ),
        INDEXER_PATCHES,
        EAGER,
    ),
    "prefix cache": Part(
        say("The same prompts are right when cold, so suspect the prefix cache."),
        ("kv_load_fence",),
        {"enable-prefix-caching": False},
    ),
    "batching": Part(
        say("The same prompts are right alone, so suspect batching."),
        ("topk_fallback", "bitmatrix_mask"),
        {"max-num-seqs": 1, "async-scheduling": False},
    ),
}
ROUNDING = say("Rounding gives about 0.05.")
UNSEEN = say(
    "The canary cannot see faults that leave its logprobs as they are, such as a missing attention "
    "sink or SwiGLU clamp, or indexer keys at the wrong scale. It tries no prompt beyond 4K "
    "tokens, no cache beyond 2 GiB, no load from a CPU tier, no sampling and no tool call."
)


def table(result: Result) -> list[Json]:
    """A row for each way of asking."""
    return [
        {
            "check": NAMES[check.name],
            "lengths": _lengths(check),
            "index_topk": check.records[0]["index_topk"],
            "keys_found": check.found,
            "keys_asked": len(check.records),
            "prefill_error": check.prefill_error,
            "decode_error": check.decode_error,
            "status": "passed" if check.passed else "failed",
        }
        for check in grouped(result.records)
    ]


def listing(result: Result) -> list[Json]:
    names = ("index_topk", "prompt_tokens", "cached_tokens", "answer", "outcome", "error")
    return [
        {"check": NAMES[record["check"]], "expected": record["key"]}
        | {name: record[name] for name in names}
        | {"top5_error": top5_error([record])}
        for record in result.records
    ]


def _lengths(check: Check) -> str:
    return lengths_label(sorted({record["target_tokens"] for record in check.records}))


def _suspect(first: Check, every: list[Check]) -> str | None:
    """`first` is the simplest way of asking that failed. None where the pattern does not tell."""
    if first.name in (CACHED, TOGETHER):
        return "prefix cache" if first.name == CACHED else "batching"
    late = first.starts_well
    if not first.selects:
        return "decode" if late else "prefill"
    if first.name == LOW:
        return "indexer"
    if not any(check.passed for check in every if check.name == ALONE):
        return None
    return "indexer in decode" if late else "indexer"


def _to_try(part: Part, profile: Profile) -> list[Sentence]:
    survey, lines = patching.plan(profile), []
    statuses = {id: survey.findings[id].status for id in part.patches} if survey else {}
    built = [id for id in statuses if survey and id in survey.built]
    for status, said in (
        ("needed", say("Try these patches, which are needed and not built:")),
        ("review", say("Look at these patches, which could not be judged on this vLLM:")),
    ):
        if ids := [id for id in statuses if statuses[id] == status and id not in built]:
            lines.append(say("{lead} {names}.", lead=said, names=", ".join(ids)))
    if built:
        said = say("These patches run in that part:")
        lines.append(say("{lead} {names}.", lead=said, names=", ".join(built)))
    flags = {k: v for k, v in part.flags.items() if profile.engine.flags.get(k) != v}
    length = profile.engine.max_model_len or 0
    if part is PARTS["batching"] and length % PADDED_ROW_TOKENS:
        flags = {"max-model-len": length + -length % PADDED_ROW_TOKENS} | flags
    if flags:
        names = ", ".join(f"engine.flags.{k}={str(v).lower()}" for k, v in flags.items())
        said = say("Try these settings, one at a time:")
        lines.append(say("{lead} {names}.", lead=said, names=names))
    return lines


def _finding(check: str, part: str | None, *lines: Sentence) -> Json:
    return {"check": check, "part": part, "message": " ".join(lines), "lines": list(lines)}


def _wrong(check: Check) -> Sentence:
    return say(
        "Asked {check} at {lengths} tokens, it found {found} of {asked} keys, with a top-5 error "
        "of {error:.2f} ({first:.2f} on the first token, {worst:.2f} on the worst needle).",
        check=WAYS[check.name],
        lengths=_lengths(check),
        found=check.found,
        asked=len(check.records),
        error=check.error() or 0.0,
        first=check.prefill_error or 0.0,
        worst=check.worst_error,
    )


NAMES = {
    ALONE: say("alone"),
    CACHED: say("cached"),
    TOGETHER: say("together"),
    LOW: say("low top-k"),
}
WAYS = {
    ALONE: say("one at a time"),
    CACHED: say("again from the cache"),
    TOGETHER: say("all at once"),
    LOW: say("at a low index_topk"),
}


def findings(result: Result) -> list[Json]:
    """What is wrong, with `check`, `part` and `message`. Only the first failure names a part."""
    found = []
    if failure := result.failure:
        diagnosis = failure["diagnosis"]
        text = "The canary's server failed ({kind}). {what} {evidence} {fix}"
        facts = {"kind": diagnosis["kind"], "what": failure["what"], "fix": diagnosis["fix"] or ""}
        line = say(text, evidence=" ".join(diagnosis["evidence"][-3:]), **facts)
        found.append(_finding("server", None, line))
    answered = [record for record in result.records if not record["error"]]
    if errors := [record["error"] for record in result.records if record["error"]]:
        text = "Requests with no answer: {count}. The first: {error}"
        found.append(_finding("answers", None, say(text, count=len(errors), error=errors[0][:300])))
    if not all(record["step_errors"] for record in answered):
        line = say("The server gave no logprobs, so its answers cannot be judged.")
        return [*found, _finding("logprobs", None, line)]
    for record in answered:
        if record["prompt_tokens"] != record["expected_tokens"]:
            text = "A prompt of {expected} tokens was read as {served}, so suspect the tokenizer."
            line = say(
                text, expected=record["expected_tokens"], served=str(record["prompt_tokens"])
            )
            return [*found, _finding("tokens", "tokenizer", line)]
    every = grouped(answered)
    failed = [check for check in every if not check.passed]
    if failed:
        part, profile = _suspect(failed[0], every), serving(result.lab).profile
        advice = [PARTS[part].suspicion, *_to_try(PARTS[part], profile)] if part else []
        found.append(_finding(failed[0].name, part, _wrong(failed[0]), ROUNDING, *advice))
    return found + [_finding(check.name, None, _wrong(check)) for check in failed[1:]]


def not_covered(result: Result) -> list[Sentence]:
    """What this profile uses, or the canary usually tries, and this verdict says nothing of."""
    profile, every = result.lab.profile, grouped(result.records)
    names, gaps = {check.name for check in every}, []
    left_out = [
        *fitting.left_out(profile),
        *(f"config.json's {k}" for k in profile.model.overrides),
    ]
    if left_out:
        gaps.append(
            say("Not covered, since they were left out: {names}.", names=", ".join(left_out))
        )
    if result.failure:
        return gaps
    if profile.canary.size != "full":
        text = "Not covered: the real widths, since canary.size is {size}."
        gaps.append(say(text, size=profile.canary.size))
    if not any(check.selects for check in every if check.name == ALONE):
        gaps.append(say("Not covered: prompts beyond 2,048 tokens."))
    if not any(prefill.hit_cache(r) for r in result.records if r["check"] == CACHED):
        gaps.append(say("Not covered: the prefix cache, which served no prompt."))
    if TOGETHER not in names or profile.engine.flags.get("max-num-seqs") == 1:
        gaps.append(say("Not covered: requests in one batch."))
    if refused := result.low_topk_refused:
        text = "Not covered: index_topk {topk}, with which the server failed ({kind}). {what}"
        kind = refused["diagnosis"]["kind"]
        gaps.append(say(text, topk=LOW_TOPK, kind=kind, what=refused["what"]))
    elif LOW not in names:
        gaps.append(say("Not covered: index_topk {topk}, which was not started.", topk=LOW_TOPK))
    return gaps


def summary(result: Result) -> Json:
    """The verdict as data."""
    records, found = result.records, findings(result)
    return {
        "ok": not found,
        "needles": {"found": keys_found(records), "asked": len(records)},
        "top5_error": top5_error(records),
        "findings": [{k: finding[k] for k in ("check", "part", "message")} for finding in found],
        "not_covered": not_covered(result),
    }


def conclude(result: Result) -> Conclusion:
    records, found = result.records, findings(result)
    if found:
        lines = [say("The canary fails."), *(line for each in found for line in each["lines"])]
        if result.lab.profile.canary.required and "command" not in result.lab.run.read():
            lines.append(say("To go on all the same, pass --force."))
    else:
        text = "The canary passes: {found} of {asked} needles, and a top-5 error of {error:.2f}."
        error = top5_error(records) or 0.0
        lines = [say(text, found=keys_found(records), asked=len(records), error=error), UNSEEN]
    python = engines.find(result.lab.profile.engine)
    if emulated := python and engines.describe(python).get("emulated"):
        lines.append(say("The {gpu} was emulated: no AMD GPU and no AITER ran.", gpu=emulated))
    return Conclusion(lines, not_covered(result), passed=not found)
