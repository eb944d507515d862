"""What the report says about a run as a whole, read from its folder."""

import shlex
from collections.abc import Iterator

from dsv4lab import experiments
from dsv4lab import profile as profiles
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import REPORT, Beside
from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.profile.schema import speculation
from dsv4lab.report import published
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import engines, provenance, weights


def status(run: Run) -> str:
    """One word for the run. The report's own stage does not count, as it is still running."""
    info, stages = run.read(), experiments.every(*run.profile.experiments)
    if info.get("published"):
        return "published"
    states = {name: s["status"] for name, s in info["stages"].items() if name != REPORT}
    if "interrupted" in states.values():
        return "in progress" if run.runner() else "interrupted"
    if "failed" in states.values():
        return "failed"
    due = {n for n, stage in stages.items() if n != REPORT and not stage.skip_reason(run.profile)}
    due = set(states) if "command" in info else due  # `needle` and `bench` have one stage
    done = {name for name, state in states.items() if state == "passed"}
    return "passed" if due <= done else "partial" if states else "not started"


def summary(run: Run) -> Json:
    """Everything but the exhibits' content."""
    info = run.read()
    study, stages = info.get("published"), list[Json]()
    for name, stage in experiments.every(*info["stages"], *run.profile.experiments).items():
        if name == REPORT or (study and name not in info["stages"]):
            continue
        unrun = {"status": "skipped" if stage.skip_reason(run.profile) else "not run"}
        state: Json = dict(info["stages"].get(name, unrun))
        if state["status"] == "interrupted" and run.runner():
            state["status"] = "in progress"
        executed = run.path / "notebooks" / stage.notebook
        state |= {"name": name, "title": stage.title, "place": stage.place}
        state["notebook"] = executed.stem if executed.is_file() else None
        stages.append(state | Results(run, name).read())
    concluded = [s["conclusion"] for s in stages if s["conclusion"] and not s.get("stale")]
    headlines: dict[str, list[Json]] = {}
    for topic, line in (pair for each in concluded for pair in each["headlines"]):
        headlines.setdefault(topic, []).append(line)
    text = "Unplanned, in the stage {stage}: {kind}."
    unplanned = [say(text, stage=s, kind=kind).to_json() for s, kind in info.get("unplanned", ())]
    return {
        "name": run.name,
        "title": study["title"] if study else run.profile.name,
        "about": run.profile.about,
        "created": info["created"][:16].replace("T", " "),
        "published": study,
        "status": status(run),
        "source": provenance.source(run).to_json(),
        "stages": stages,
        "badges": [badge for each in concluded for badge in each["badges"]],
        "failures": unplanned + headlines.pop("Failures", []),
        "headlines": list(headlines.items()),
        "bottlenecks": [line.to_json() for line in _bottlenecks(run)],
        "command": None if study else command(run),
    }


def _bottlenecks(run: Run) -> Iterator[Sentence]:
    """What is likely to be slow, going by the settings. Nothing here was profiled."""
    flags, known = run.profile.engine.flags, catalogue.patches()
    for id in Results(run, "patches").fact("built") or ():
        if id in known and (kernel := known[id].slows):
            yield say("The patch {id} runs this in plain torch: {kernel}.", id=id, kernel=kernel)
    if flags.get("enforce-eager"):
        yield say(
            "Eager mode: no graphs are captured, so every step pays Python's launch overhead."
        )
    if engines.is_vllm(run.profile) and not speculation(flags):
        yield say("No speculative decoding.")


def parameters(run: Run) -> Json:
    """The settings that the run's notebooks were given."""
    return {k: v for s in run.read()["stages"].values() for k, v in s.get("parameters", {}).items()}


def command(run: Run) -> str:
    """The command that makes the run again, from a shipped profile where it stems from one."""
    if "command" in (info := run.read()):
        return info["command"]
    try:
        changed = profiles.differences(profiles.shipped(run.profile.name), run.profile)
    except BadInput:
        return f"dsv4lab bundle {run.name} --out repro && dsv4lab run repro/profile.yaml"
    words = ["dsv4lab", "run", run.profile.name]
    for key, value in ({key: new for key, (_, new) in changed.items()} | parameters(run)).items():
        words += ["--set", f"{key}={profiles.written(value)}"]
    return shlex.join(words)


def contrast(run: Run, beside: Beside) -> list[Json]:
    """How a run differs from a published study. Without this the two are never shown together."""
    profile, machine, study = (
        run.profile,
        run.read().get("machine", {}),
        published.load(beside.study),
    )
    ours = {
        "hardware": machine.get("hardware") or say("unknown"),
        "model": run.read().get("served_model") or weights.title(profile.model),
        "engine": f"{profile.engine.kind} {machine.get(profile.engine.kind) or ''}",
        "workload": beside.workload(profile),
    }
    return [{"what": say(what), "measured": ours[what], "published": study[what]} for what in ours]
