"""What the report says of a run as a whole: its status, its finding, and how to make it again."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from dsv4lab import experiments, verdicts, workspace
from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, as_sentence, clip, joined, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import REPORT, Experiment
from dsv4lab.patches import catalogue, fast
from dsv4lab.profile.flags import speculation
from dsv4lab.report import failures, presentation
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results, stored_rows
from dsv4lab.server import engines, provenance, snapshot
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, SKIPPED

OUTLINE: Json = files.data_beside(__file__, "outline.yaml")
STOPPED = ("failed", "interrupted", "in progress")
MARKS = {PASSED: "✓", FAILED: "✗", NOT_JUDGED: "?", SKIPPED: "–", "interrupted": "!", "mixed": "~"}
OUR_READING = (
    "The verdicts and intervals are the workbench's reading of the study's figures, and not"
    " its author's."
)
HOLDS_DOTTED_KEYS = re.compile(
    r"(negative_cases\.[^.]+\.set|topk_sweep\.arms\.[^.]+|tuning\.keys|.+_toggle)\.(.+)"
)
FIRST_PREPARATION = 80  # from this place on, a stage has no finding


def is_empty(run: Run) -> bool:
    """Whether the run holds no stage, request or failure."""
    if "published" in (info := run.read()) or info["stages"].keys() - {REPORT}:
        return False
    return all(record["kind"] == "launch" for record in run.records.of())


def stage_status(run: Run, name: str, stored: Json | None = None) -> str:
    """One word for a stage. It has passed only while its results are whole, and are its latest."""
    info, stored = run.read(), stored or Results(run, name).read()
    state, conclusion = info["stages"].get(name), stored["conclusion"]
    if state is None:
        if all(stage != name for stage, _ in info.get("unplanned", ())):
            return "not run"
        # A request failed in a notebook that has not concluded. One of the user's fails no study.
        is_aside = info["stages"] and name not in experiments.every()
        return NOT_JUDGED if is_aside else FAILED
    if state["status"] == "interrupted":
        return "in progress" if run.runner() else "interrupted"
    if state["status"] != PASSED:
        return state["status"]
    if state.get("stale") or stored.get("damaged") or not conclusion:
        return NOT_JUDGED
    return str(conclusion["verdict"])


def _has_run(status: str, stored: Json) -> bool:
    """A stage that found that none of its checks applies is skipped too, but it has run."""
    if status == SKIPPED and stored["conclusion"]:
        return bool(stored["conclusion"]["verdict"] == SKIPPED)
    return status not in (SKIPPED, "not run")


def status(run: Run) -> str:
    """One word for the run. The report's own stage does not count, as it is still running."""
    info = run.read()
    if info.get("published"):
        return "published"
    ran: dict[str, Any] = {}
    for name in {*info["stages"], *(stage for stage, _ in info.get("unplanned", ()))} - {REPORT}:
        stored = Results(run, name).read()
        if _has_run(word := stage_status(run, name, stored), stored):
            ran[name] = word
    if not ran:
        return "not started"
    if "in progress" in ran.values():
        return "in progress"
    verdict = verdicts.together(ran.values())
    if verdict != FAILED and "interrupted" in ran.values():
        return "interrupted"
    if verdict != PASSED or "command" in info:  # `needle` and `bench` have one stage
        return verdict
    stages = experiments.every(*run.profile.experiments)
    due = {name for name, stage in stages.items() if not stage.skip_reason(run.profile)}
    return PASSED if due - {REPORT} <= ran.keys() else "partial"


def _stage(run: Run, stage: Experiment, met: list[Json]) -> Json:
    info, name = run.read(), stage.name
    stored = Results(run, name).read()
    own = [failure for failure in met if failure["stage"] == name]
    state: Json = {**info["stages"].get(name, {}), "status": stage_status(run, name, stored)}
    if own and state["status"] == "not run":  # an older run does not list its failures
        state["status"] = FAILED
    state["ran"] = _has_run(state["status"], stored)
    if not state["ran"] and stage.skip_reason(run.profile, name in info.get("only", ())):
        state["status"] = SKIPPED
    elif not state["ran"] and state["status"] == SKIPPED:  # an earlier stage failed
        state["status"] = "not reached"
    executed, guide = run.path / "notebooks" / stage.notebook, presentation.of(name)
    state |= {"name": name, "title": stage.title, "place": guide.place, "failures": own}
    state |= {"about": guide.about, "leads": guide.leads}
    state |= {"notebook": executed.stem if executed.is_file() else None} | stored
    if state["conclusion"]:
        state["conclusion"] = state["conclusion"] | {"facts": {}}
    state["concluded"] = bool(state["ran"] and state["conclusion"] and not state.get("stale"))
    if state["ran"]:
        asked = run.records.last_attempts(stage=name)
        state["workload"] = _workload(run, name)
        state["source"] = provenance.source(run, name).to_json()
        logs = set(failures.logs(run, asked, state["status"] in STOPPED))
        state["logs"] = sorted(logs - {failure["log"] for failure in own})
    state["finding"] = _finding(state) if state["ran"] else []
    return state


def _finding(stage: Json) -> list[Json]:
    """What the stage found, or why it found nothing."""
    conclusion, title = stage["conclusion"] if stage["concluded"] else None, say(stage["title"])
    if stage["status"] == PASSED:
        headlines = [line for topic, line in stage["conclusion"]["headlines"]]
        return headlines or stage["conclusion"]["lines"][:1]
    if stage["status"] == SKIPPED:
        return [say("The stage “{stage}” was skipped.", stage=title).to_json(), *_gaps(stage)]
    if stage["status"] == NOT_JUDGED:
        return [say("The stage “{stage}” has no verdict.", stage=title).to_json(), *_gaps(stage)]
    if stage["status"] == "in progress":
        return [say("The stage “{stage}” is still running.", stage=title).to_json()]
    if stage["status"] == "interrupted":
        return [say("The stage “{stage}” was interrupted.", stage=title).to_json()]
    lines = [
        as_sentence(f["what"] if f["kind"] == "unknown" else f["cause"]).to_json()
        for f in stage["failures"][-1:]
    ]
    if conclusion and conclusion["verdict"] == FAILED:
        lines += conclusion["lines"][:3]
    lines = lines or [as_sentence(clip(stage.get("reason") or "", 300)).to_json()]
    return [say("The stage “{stage}” failed.", stage=title).to_json(), *lines]


def _gaps(stage: Json) -> list[Json]:
    """Why a stage was skipped, or why it was not judged and what would settle it."""
    conclusion = stage["conclusion"]
    if stage["concluded"] and conclusion["verdict"] == stage["status"]:
        return list(conclusion["reasons"])
    if stage.get("damaged"):
        return [
            say("A stored file is damaged. `dsv4lab run --resume RUN` makes it again.").to_json()
        ]
    if stage["status"] == NOT_JUDGED and stage.get("reason"):
        return [as_sentence(clip(stage["reason"], 300)).to_json()]
    return [say("Its last attempt left no conclusion. Run its notebook to the end.").to_json()]


def _badges(stage: Json) -> Iterator[Json]:
    """The stage's badges. Those of a damaged stage vouch for nothing."""
    for badge in stage["conclusion"]["badges"]:
        is_void = stage.get("damaged") and badge["status"] != FAILED
        yield badge | {"status": NOT_JUDGED} if is_void else badge


def _figure(stage: Json) -> Json | None:
    """The stage's main figure, unless it is from an earlier attempt or is lost."""
    drawn = {e["file"]: e for e in stage["exhibits"] if e["kind"] == "figure"}
    names = [n for n in (drawn if stage["leads"] is None else stage["leads"]) if n in drawn]
    usable = names and not (stage.get("stale") or stage.get("damaged"))
    return drawn[names[0]] | {"stage": stage["name"]} if usable else None


def facts(run: Run, stages: list[str], one: str | None = None) -> list[Json]:
    """The model, hardware, engine and workload of some stages, or of `one`, as a table's rows."""
    found, study = provenance.facts(run, one), run.read().get("published")
    rows = {"model": provenance.model_named(found)}
    rows |= {name: as_sentence(found[name]) for name in ("hardware", "engine")}
    if study:
        rows["workload"] = as_sentence(study["workload"])
    elif asked := dict.fromkeys(filter(None, (_workload(run, name) for name in stages))):
        rows["workload"] = joined(asked, "{first}; {second}")
    return stored_rows({"what": say(name), "value": value} for name, value in rows.items())


def _workload(run: Run, stage: str) -> Sentence | None:
    asked = [] if "published" in run.read() else run.records.last_attempts(stage=stage)
    experiment = experiments.every(stage)[stage]
    said = presentation.of(stage).workload(asked)
    return say("{stage}: {line}", stage=say(experiment.title), line=said) if said else None


def of(run: Run, title: str | Mapping[Any, str] | None = None) -> Json:
    """Everything but the exhibits' content, scrubbed. An author's own `title` stays as it is."""
    info, met = run.read(), failures.of(run)
    study, named = info.get("published"), [*info["stages"], *run.profile.experiments]
    stages = [
        _stage(run, stage, met)
        for name, stage in experiments.every(*named, *(f["stage"] for f in met)).items()
        if name != REPORT and (not study or name in info["stages"])
    ]
    ranked = sorted(stages, key=lambda stage: stage["place"])
    stopped = [] if study else [stage for stage in stages if stage["status"] in STOPPED]
    unjudged = [stage for stage in ranked if stage["status"] == NOT_JUDGED]
    found = [s for s in ranked if s["finding"] and s["place"] < FIRST_PREPARATION]
    found.sort(key=lambda stage: stage["status"] == SKIPPED)
    lead = next(iter(stopped + unjudged + found), None)
    concluded = [stage for stage in stages if stage["concluded"]]
    headlines: dict[str, list[Json]] = {}
    said = [("Patches", line) for line in info.get("defects", ())]
    said += [(topic, line) for s in concluded for topic, line in s["conclusion"]["headlines"]]
    for topic, line in said:
        if not (lead and line in lead["finding"]) and line not in headlines.get(topic, ()):
            headlines.setdefault(topic, []).append(line)
    server = files.digest(run.profile.name, run.profile.server_settings(), str(run.profile.patches))
    run_status = status(run)
    if stopped and run_status in (PASSED, "partial"):  # an older run does not list its failures
        run_status = FAILED
    whole = run_status == PASSED and not (info.get("only") or provenance.is_recast(run))
    told = {
        "name": run.name,
        "title": study["title"] if study else run.profile.name,
        "about": run.profile.about if whole else None,  # it describes all that the profile does
        "created": info["created"][:16].replace("T", " "),
        "published": study,
        "caveat": OUR_READING if study and "topk_sweep" in info["stages"] else None,
        "notes": info.get("notes", {}),
        "status": run_status,
        "source": provenance.source(run).to_json(),
        "facts": facts(run, [stage["name"] for stage in ranked]),
        "stages": stages,
        "stopped": [stage["name"] for stage in stopped],
        "unjudged": [stage["name"] for stage in unjudged],
        "finding": lead["finding"] if lead else [say("It has no finding yet.").to_json()],
        "lead": lead and lead["name"],
        "figure": next(filter(None, map(_figure, [*stopped[:1], *found])), None),
        # This run keeps its card on the index until later runs settle all that it asked.
        "asks": [_question(run, server, stage) for stage in (*found, *stopped, *unjudged)],
        "settles": [
            question
            for stage in concluded
            if stage["status"] in (PASSED, FAILED)
            for question in (_question(run, server, stage), files.digest(server, stage["name"]))
        ],
        "server": server,
        "badges": [badge for stage in concluded for badge in _badges(stage)],
        "failures": met,
        "provoked": headlines.pop("Failures", []),
        "headlines": list(headlines.items()),
        "bottlenecks": [line.to_json() for line in _bottlenecks(run)],
        "command": None if study else command(run),
    }
    own = {"title": {"en": title} if isinstance(title, str) else title} if title else {}
    return dict(run.scrubber().data(told)) | own


def _question(run: Run, server: str, stage: Json) -> str:
    """A name for what a stage asked of a server. Of one that did not end, only its name counts."""
    if not stage["concluded"]:
        return files.digest(server, stage["name"])
    settings = profiles.value(run.profile, stage["name"]), stage.get("parameters") or {}
    return files.digest(server, stage["name"], stage["workload"], settings)


def _bottlenecks(run: Run) -> Iterator[Sentence]:
    """What is likely to be slow, going by the settings, in a run that was not profiled."""
    served = run.profile.launches and provenance.facts(run)["asked"]
    if Results(run, "profiling").read()["conclusion"] or not served:
        return
    flags, known = run.profile.engine.flags, catalogue.patches()
    built = Results(run, "patches").fact("built") or ()
    for id in () if fast.ID in built else built:  # the kernels take the place of most fallbacks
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


def patched_files(run: Run) -> list[Json]:
    """The files that the run's patches changed, each with its diff and checksum."""
    return overlay(run) or []


def overlay(run: Run) -> list[Json] | None:
    """Like `patched_files`, but None if the run does not tell, and they cannot be made again."""
    if launched := snapshot.read(run):
        return list(launched["files"])
    if (built := Results(run, "patches").fact("files")) is not None:
        return list(built)
    return provenance.kept_overlay(run) or snapshot.rebuilt(run)


def only(run: Run) -> list[str]:
    """The stages that the run was limited to. Empty for a whole batch."""
    info = run.read()
    ran = [name for name, state in info["stages"].items() if state["status"] != "skipped"]
    chosen = {*info.get("only", ()), *ran} if info.get("only") or "batch" not in info else set()
    return [name for name in experiments.every(*chosen) if name in chosen]


def _from_shipped(run: Run) -> tuple[str, Json] | None:
    """The shipped profile that is nearest to the run's, and the settings that turn it into that."""
    own, found = run.profile, []
    names = [own.name] if own.name in workspace.PROFILES else workspace.PROFILES
    for name in (name for name in names if workspace.shipped(f"params/{name}.yaml").is_file()):
        base = profiles.shipped(name)
        settings: Json = {}
        for key, (_, new) in profiles.differences(base, own).items():
            if inner := HOLDS_DOTTED_KEYS.fullmatch(key):
                settings.setdefault(inner[1], {})[inner[2]] = new
            else:
                settings[key] = new
        with contextlib.suppress(BadInput):
            if name == own.name or profiles.change(base, settings) == own:
                found.append((name, settings))
    return min(found, key=lambda pair: len(pair[1]), default=None)


def command(run: Run) -> str:
    """The command that makes the run again. It starts from a profile that every reader has."""
    if "command" in (info := run.read()):
        return info["command"]
    if not (nearest := _from_shipped(run)):
        return f"dsv4lab bundle {run.name} --out repro && repro/scripts/run.sh"
    name, settings = nearest[0], nearest[1] | parameters(run)
    if profiles.value(run.profile, "needle.seed") is None and run.records.of("needle"):
        settings.setdefault("needle.seed", run.seed)
    words = ["dsv4lab", "run", name]
    if (machine := info.get("machine", {})).get("emulated"):  # it makes its own interpreter
        release = str(machine.get("vllm")).partition("+")[0]
        words = ["scripts/rehearse.sh", name, "--vllm", release]
        settings.pop("engine.python", None)
    if stages := only(run):
        words += ["--only", ",".join(stages)]
    for key, value in settings.items():
        words += ["--set", f"{key}={profiles.written(value)}"]
    return shlex.join(words)
