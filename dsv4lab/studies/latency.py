"""Prefill by the state of the server, recall after eviction, and isolation."""

from __future__ import annotations

from statistics import median

from dsv4lab.conclusion import Conclusion, say, tokens_label
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.probes import caching, isolation, prefill
from dsv4lab.studies.timing import Block


def _row(state: str, records: list[Json]) -> list[Json]:
    timed = [record for record in records if record and record["ttft_s"]]
    if not timed:
        return []
    block = Block([record["ttft_s"] for record in timed])
    low_s, high_s = block.interval_s() or (None, None)
    hits = {prefill.hit_cache(record) for record in timed}
    confirmed = "not reported" if hits == {None} else "yes" if hits == {state == "cached"} else "no"
    tokens = timed[0]["prompt_tokens"]
    return [
        {"state": state, "prompt_tokens": tokens, "runs": len(block), "ttft_s": block.typical_s}
        | {"low_95_s": low_s, "high_95_s": high_s, "confirmed": confirmed}
        | {"prefill_tok_s": tokens / block.typical_s if tokens and state != "cached" else None}
    ]


def prefills(lab: Lab) -> list[Json]:
    """The first after a start is the launch's warm-up, unless the profile pays for a restart."""
    settings, wording = lab.profile.load, lab.profile.needle
    if not (tokens := settings.prefill_tokens):
        return []
    restart = settings.restart_for_prefill and lab.profile.launches
    target = lab.target(fresh=restart)
    first = prefill.cold(target, wording, {"target_tokens": tokens, "restarted": restart}, "warmup")
    pairs = [
        caching.cold_then_cached(target, wording, tokens, n)
        for n in range(settings.prefill_repeats)
    ]
    started = {
        launch["start"] for launch in lab.run.records.of("launch") if launch["stage"] == "launch"
    }
    gated = [
        r for r in lab.run.records.of("warmup") if r["stage"] == "launch" and r["start"] in started
    ]
    return [
        *_row("first after a start", [first] if restart else gated[-1:]),
        *_row("warm and cold", pairs),
        *_row("cached", [pair["again"] for pair in pairs]),
    ]


def eviction(lab: Lab) -> list[Json]:
    settings = lab.profile.load
    if not (settings.prefill_tokens and settings.evict_tokens):
        return []
    record = caching.recall_after_eviction(
        lab.target(), lab.profile.needle, settings.prefill_tokens, settings.evict_tokens
    )
    names = (
        "target_tokens",
        "evict_tokens",
        "cold",
        "after",
        "cold_s",
        "after_s",
        "cached_tokens",
        "served_from",
    )
    return [{name: record[name] for name in names}]


def isolations(lab: Lab) -> list[Json]:
    settings, target = lab.profile.load, lab.target()
    records = [
        isolation.behind(target, lab.profile.needle, {"target_tokens": tokens, "repeat": repeat})
        for tokens in filter(None, [settings.isolation_tokens])
        for repeat in range(settings.prefill_repeats)
    ]
    names = ("target_tokens", "alone_ttft_s", "ttft_s", "long_ttft_s", "error")
    return [{name: record[name] for name in names} for record in records]


def conclude(prefill_rows: list[Json], evictions: list[Json], waits: list[Json]) -> Conclusion:
    conclusion = Conclusion([])
    for row in prefill_rows:
        text = "Prefill of {tokens} tokens, {state}: {seconds:.2f} s."
        conclusion.lines.append(
            say(
                text,
                tokens=str(row["prompt_tokens"]),
                state=say(row["state"]),
                seconds=row["ttft_s"],
            )
        )
        if row["confirmed"] == "no":
            conclusion.warnings.append(
                say("cached_tokens contradicts the state '{state}'.", state=say(row["state"]))
            )
    for row in evictions:
        text = (
            "A needle asked again after {evicted} other tokens: {after} (cold: {cold}). "
            "Its prefix: {source}."
        )
        facts = {"after": row["after"], "cold": row["cold"], "source": say(row["served_from"])}
        conclusion.lines.append(say(text, evicted=tokens_label(row["evict_tokens"]), **facts))
        conclusion.passed &= row["after"] == "pass" or row["cold"] == row["after"] == "wrong"
        if row["served_from"] == "still in the GPU cache":
            conclusion.warnings.append(say("The prefix was not evicted. Raise load.evict_tokens."))
    if behind := [row for row in waits if row["ttft_s"]]:
        text = (
            "A short request waits {behind:.2f} s behind a prefill of {length} tokens, "
            "and {alone:.2f} s alone."
        )
        medians = {
            key: median(row[name] for row in behind)
            for key, name in (("behind", "ttft_s"), ("alone", "alone_ttft_s"))
        }
        conclusion.lines.append(
            say(text, length=tokens_label(behind[0]["target_tokens"]), **medians)
        )
    elif waits:
        conclusion.warnings.append(
            say("No short request overlapped the long prefill. Raise load.isolation_tokens.")
        )
    conclusion.passed &= not any(row["error"] for row in waits)
    return conclusion
