"""A published study as a run, put through the same analysis and figures as a measured one."""

import shutil
from pathlib import Path

from filelock import FileLock

from dsv4lab import experiments, files, workspace
from dsv4lab.errors import BadInput, suggest
from dsv4lab.files import Json
from dsv4lab.lab import Lab
from dsv4lab.profile import from_json
from dsv4lab.runs import FORMAT, Run, RunInfo

FOLDER = Path(__file__).parent / "studies"
FACTS = ("credit", "title", "hardware", "model", "engine", "workload")


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def load(name: str) -> Json:
    if name not in names():
        raise BadInput(f"No published study '{name}'.{suggest(name, names())}")
    study: Json = files.data_beside(__file__, f"studies/{name}.yaml")
    return study


def run(name: str) -> Run:
    """The study's run. It is made once for each version of the workbench, in the cache."""
    study = load(name)
    made = Run(workspace.cache() / "published" / workspace.code_digest() / f"published-{name}")
    made.path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(made.path.with_suffix(".lock")):
        if not (made.path / ".done").exists():
            shutil.rmtree(made.path, ignore_errors=True)
            _fill(made, name, study)
            (made.path / ".done").touch()
    return made


def _fill(made: Run, name: str, study: Json) -> None:
    settings = from_json({"name": name, "study": name, "engine": {"kind": "external"}}, name)
    created, facts = f"{study['date']}T00:00:00+00:00", {fact: study[fact] for fact in FACTS}
    info = RunInfo(format=FORMAT, created=created, profile=settings.model_dump(), stages={}, seed=0)
    files.write_json(made.path / "run.json", {**info, "published": facts})
    for experiment in experiments.every().values():
        lab = Lab(made, settings, experiment.name)
        if conclusion := experiment.published(lab, study):
            lab.results.conclude(conclusion)
