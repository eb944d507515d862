"""The report: a static site of every run, and what it says about each as a whole.

A run's pages are made again only when the run has changed.
"""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from dsv4lab import experiments, files, workspace
from dsv4lab import profile as profiles
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.experiments import REPORT
from dsv4lab.files import Json, expand
from dsv4lab.frames import Frame, to_frame
from dsv4lab.patches import catalogue
from dsv4lab.privacy import Scrubber
from dsv4lab.profile.flags import speculation
from dsv4lab.report import pages, published
from dsv4lab.results import Results, as_csv
from dsv4lab.runs import Run, every_run, scan
from dsv4lab.server import engines, provenance

MARK = ".dsv4lab-site"
STAMP = ".stamp"


def build(out: Path | None = None, only: list[Run] | None = None) -> Path:
    """Build the site from every run, or from `only` these, and return its first page."""
    out = expand(out or workspace.outputs() / "site").absolute()
    files.require_ours(out, MARK, "a report", ignore=["CNAME"])
    runs, problems = (only, []) if only else scan()
    for name in (MARK, ".nojekyll"):
        files.write(out / name, "")
    with FileLock(out / ".lock"):
        summaries = []
        for run in (*reversed(runs), *map(published.run, published.names())):
            try:
                summaries.append(_build_run(run, out / "runs"))
            except (BadInput, FileNotFoundError, KeyError) as error:  # one run never hides the rest
                problems.append(f"{run.name} is damaged: {error}")
        for stamp in (out / "runs").glob(f"*/{STAMP}"):
            if stamp.parent.name not in {summary["name"] for summary in summaries}:
                shutil.rmtree(stamp.parent)
        measured = [summary for summary in summaries if not summary["published"]]
        rows = [{"run": s["name"], "status": s["status"], "source": s["source"]} for s in measured]
        files.write(out / "runs.csv", as_csv(rows))
        pages.write(out, "index.html", root="", runs=summaries, problems=Scrubber().data(problems))
    return out / "index.html"


def _build_run(run: Run, parent: Path) -> Json:
    scrub = Scrubber(run.path, run.profile.model.id)
    summary: Json = scrub.data(summary_of(run))
    folder = parent / summary["name"]
    sources = sorted([*run.path.glob("stages/*/[!.]*"), *run.path.glob("notebooks/*.ipynb")])
    own = (run.path / "stages" / REPORT, f"11_{REPORT}")  # these change while the site is built
    sources = [path for path in sources if not {path.parent, path.stem} & set(own)]
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    stamp = files.digest(workspace.code_digest(), summary, stats, len(scrub.secrets))
    if not (folder / STAMP).exists() or (folder / STAMP).read_text() != stamp:
        pages.write_run(run, summary, folder, scrub)
        files.write(folder / STAMP, stamp)
    return summary


def conclude(index: Path) -> Conclusion:
    text = "Runs in the report: {count}. It opens at {path}"
    line = say(text, count=len(every_run()), path=str(index))
    return Conclusion([line], [say("Left out: {why}", why=why) for why in scan()[1]])


def listing() -> Frame:
    return to_frame({"run": run.name, "status": status(run)} for run in reversed(every_run()))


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


def summary_of(run: Run) -> Json:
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
    """What is likely to be slow, going by the settings, in a run that was not profiled."""
    if Results(run, "profiling").read()["conclusion"]:
        return
    flags, known = run.profile.engine.flags, catalogue.patches()
    for id in Results(run, "patches").fact("built") or ():
        if id in known and (kernel := known[id].slows):
            yield say("The patch {id} runs this in plain torch: {kernel}.", id=id, kernel=kernel)
    if flags.get("enforce-eager"):
        text = "Eager mode: no graphs are captured, so every step pays Python's launch overhead."
        yield say(text)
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
