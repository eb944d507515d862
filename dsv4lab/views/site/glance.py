"""What a reader asks first about a run, and what the report adds to its stages' own exhibits."""

from __future__ import annotations

import shlex

from dsv4lab import profile as profiles
from dsv4lab.conclusion import Sentence, lengths_label, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.prepare import download
from dsv4lab.runs import Run
from dsv4lab.serving.kv.plan import speculation
from dsv4lab.views.exhibits import Exhibits, plain


def gates(run: Run) -> list[Json]:
    """The canary, the launch's gates, and then each stage that judges correctness."""
    canary = run.read()["stages"].get("canary", {}).get("status")
    rows = [{"name": "canary", "status": canary}] if canary in ("passed", "failed") else []
    rows += [
        {
            "name": row.get("gate") or row["check"],
            "status": row.get("status") or ("passed" if row["outcome"] == "pass" else "failed"),
        }
        for row in Exhibits(run, "launch").rows("gates")
    ]
    for stage, name in (("needle", "needles"), ("tool_calls", "tool calls")):
        counts = Exhibits(run, stage).rows("rates" if stage == "needle" else "manners")
        if counts:
            judged = sum(row.get("judged") or row["pass"] + row.get("wrong", 0) for row in counts)
            passed = sum(row["pass"] for row in counts)
            state = run.read()["stages"][stage]["status"]
            mixed = state == "passed" and passed < judged
            rows.append(
                {"name": name, "status": "mixed" if mixed else state, "score": f"{passed}/{judged}"}
            )
    return rows


def advice(run: Run) -> list[Sentence]:
    """One line an arm: the value to use at each length."""
    arms: dict[str, dict[str, list[int]]] = {}
    key = ""
    for row in Exhibits(run, "topk_sweep").rows("recommendation"):
        key = next(name for name in row if name not in ("arm", "target_tokens"))
        arms.setdefault(row.get("arm", ""), {}).setdefault(plain(row[key]) or "✗", []).append(
            row["target_tokens"]
        )
    lines = []
    for arm, chosen in arms.items():
        choices = "; ".join(
            f"{lengths_label(lengths)}\u00a0→\u00a0{value}" for value, lengths in chosen.items()
        )
        line = say("{key} by length: {choices}", key=key, choices=choices)
        lines.append(say("{arm}: {line}", arm=arm, line=line) if arm else line)
    return lines


def failures(run: Run) -> list[Sentence]:
    lines = [
        say("Unplanned, in the stage {stage}: {kind}.", stage=stage, kind=kind)
        for stage, kind in run.read().get("unplanned", ())
    ]
    cases = [
        row for row in Exhibits(run, "negative_cases").rows("cases") if row["result"] != "unplanned"
    ]
    if found := ", ".join(dict.fromkeys(row["found"] for row in cases if row["found"] != "none")):
        text = (
            "The study reports: {kinds}."
            if run.read().get("published")
            else "Provoked on purpose: {kinds}."
        )
        lines.append(say(text, kinds=found))
    return lines


def bottlenecks(run: Run) -> list[Sentence]:
    """Read from the settings. Nothing here was profiled."""
    flags, known = run.profile.engine.flags, catalogue.patches()
    built = [
        row["id"] for row in Exhibits(run, "patches").rows("patches") if row["built"] == "ours"
    ]
    lines = [
        say(
            "The patch {id} runs this in plain torch: {kernel}.", id=id, kernel=str(known[id].slows)
        )
        for id in built
        if id in known and known[id].slows
    ]
    if flags.get("enforce-eager"):
        lines.append(
            say("Eager mode: no graphs are captured, so every step pays Python's launch overhead.")
        )
    if run.profile.engine.kind == "vllm" and not speculation(flags):
        lines.append(say("No speculative decoding."))
    return lines


def command(run: Run) -> str:
    """The command that makes the run again, from a shipped profile where it stems from one."""
    head = run.read()
    if "command" in head:
        return str(head["command"])
    try:
        changed = profiles.differences(profiles.shipped(run.profile.name), run.profile)
    except BadInput:
        return f"dsv4lab bundle {run.name} --out repro && dsv4lab run repro/profile.yaml"
    words = ["dsv4lab", "run", run.profile.name]
    for key, (_, value) in changed.items():
        words += ["--set", f"{key}={profiles.written(value)}"]
    asked = [name for name, state in head["stages"].items() if state.get("parameters")]
    for key, value in (
        pair for name in asked for pair in head["stages"][name]["parameters"].items()
    ):
        words += ["--set", f"{key}={profiles.written(value)}"]
    return shlex.join(words)


def contrast(run: Run, study: Json, stage: str) -> list[Json]:
    """How a run differs from a published study. Without this the two are never shown together."""
    profile, machine = run.profile, run.read().get("machine") or {}
    sweep, load = profile.topk_sweep, profile.load
    workload = (
        say(
            "{words} words in, {tokens} tokens out, temperature {temperature}, top_p {top_p}",
            words=load.prompt_words,
            tokens=load.output_tokens,
            temperature=load.temperature,
            top_p=load.top_p,
        )
        if stage == "load"
        else say(
            "needles at {lengths} tokens, {count} a cell",
            lengths=lengths_label(sweep.lengths),
            count=len(sweep.depths) * sweep.repeats,
        )
    )
    ours = {
        "hardware": machine.get("hardware") or say("unknown"),
        "model": run.read().get("served_model") or download.title(profile.model),
        "engine": f"{profile.engine.kind} {machine.get(profile.engine.kind) or ''}",
        "workload": workload,
    }
    return [
        {"what": say(what), "measured": value, "published": study[what]}
        for what, value in ours.items()
    ]
