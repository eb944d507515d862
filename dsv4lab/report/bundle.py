"""A run as a reproduction folder, laid out like the DSW study's. It holds no weights."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from dsv4lab import experiments
from dsv4lab.base import files, folders, privacy, publishing
from dsv4lab.base.files import Json, expand
from dsv4lab.base.publishing import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.report import (
    bundle_settings,
    bundle_shell,
    documents,
    published,
    reproduction,
    site,
    wheel,
)
from dsv4lab.report.choice import Choice
from dsv4lab.runs import Run
from dsv4lab.server import engines, environment, launcher, pinning, snapshot

ENV_REPORT = "env_report.txt"


def write(run: Run, out: Path) -> Path:
    """Write the bundle, unless something in it looks like a credential."""
    if published.is_study(run):
        raise BadInput(f"{run.name} was not measured here, so there is nothing to repeat.")
    out = expand(out).absolute()
    folders.require_ours(out, None, "a bundle")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "bundle")
        draft.mkdir()
        for missing in _fill(run, draft):
            print(f"Warning: {missing}")
        publishing.require_clean(draft, "The bundle", Choice.stored().allow)
        with files.writing(out):
            out.mkdir(parents=True, exist_ok=True)
            for path in draft.iterdir():
                shutil.move(path, out)
    return out


def _fill(run: Run, out: Path) -> list[str]:
    """Write every file of the bundle, and return a sentence on each thing that it lacks."""
    scrub = documents.scrubber(run)
    patched = _patched_files(run)
    copy = _copy_run(run, out / "runs", scrub)
    _copy_figures(copy, out / "figures")
    _write_diffs(patched or [], out / "patches")
    if (copy.path / ENV_REPORT).exists():
        shutil.copyfile(copy.path / ENV_REPORT, out / ENV_REPORT)
    else:
        files.write(out / ENV_REPORT, scrub(_environment(run)))

    portable = bundle_settings.portable(run, out)
    portable.missing += _copy_notebooks(run, out / "notebooks", scrub)
    files.write(out / "profile.yaml", portable.as_yaml())
    bundle_shell.write(run, portable, patched, wheel.write(out / "workbench"))

    studies = [published.run(name) for name in published.names()]
    site.build(out / "reports", [copy, *studies], front_pages=[])
    listed = [path for path in sorted(out.rglob("[!.]*")) if path.is_file()]
    contents = ((str(path.relative_to(out)), path.read_bytes()) for path in listed)
    files.write(out / "SHA256SUMS", folders.checksums(contents))
    return portable.missing


def _patched_files(run: Run) -> list[Json] | None:
    """The run's patched files. None if it started no server, and there is no vLLM to look at."""
    patched = reproduction.overlay(run)
    if patched is None and snapshot.was_started(run):
        raise BadInput(
            f"The run {run.name} did not store its patches, and the vLLM and the weights here are "
            "not those that it ran on. Bundle it where it ran, or run it again."
        )
    return patched


def _copy_run(run: Run, runs: Path, scrub: Scrubber) -> Run:
    """Copy the run's folder into `runs`, scrubbed."""
    copy = runs / scrub(run.name)
    for path in sorted(run.path.rglob("[!.]*")):
        is_trace = path.is_relative_to(run.path / "traces")  # large, and cannot be scrubbed
        if is_trace or path.is_symlink() or not path.is_file():
            continue
        is_code = path.is_relative_to(run.path / "patches")  # it was checked for secrets when read
        content = path.read_bytes() if is_code else _scrubbed(path, scrub)
        files.write(copy / path.relative_to(run.path), content)
    return Run(copy)


def _scrubbed(path: Path, scrub: Scrubber) -> bytes:
    """A file of a run, fit to publish. Text becomes UTF-8."""
    data = path.read_bytes()
    if path.suffix in (".png", ".svg"):
        return data
    if path.suffix == ".csv":  # it keeps the mark that makes Excel read UTF-8
        return scrub(files.as_text(data)).encode("utf-8-sig")
    if path.suffix not in (".json", ".jsonl", ".ipynb"):
        return scrub(files.as_text(data)).encode()
    lines = []
    json_texts = data.split(b"\n") if path.suffix == ".jsonl" else [data]
    for text in json_texts:
        with contextlib.suppress(ValueError):  # it was torn by a kill
            lines.append(json.dumps(scrub.data(json.loads(text))) + "\n")
    return "".join(lines).encode()


def _copy_figures(run: Run, folder: Path) -> None:
    folder.mkdir()
    for figure in run.path.glob("stages/*/figure-*"):
        stage = figure.parent.name
        shutil.copyfile(figure, folder / f"{stage}-{figure.name.removeprefix('figure-')}")


def _write_diffs(patched: list[Json], folder: Path) -> None:
    folder.mkdir()
    for file in patched:
        files.write(folder / f"{file['path'].replace('/', '--')}.diff", file["diff"])


def _copy_notebooks(run: Run, folder: Path, scrub: Scrubber) -> list[str]:
    """Copy each stage's notebook, as it is now. Returns a sentence on each that is gone."""
    missing = []
    for name in reproduction.unskipped_stages(run):
        if source := experiments.every(name)[name].source():
            files.write(folder / source.name, wheel.cleaned(source, scrub))
        else:
            missing.append(f"The stage `{name}` has no notebook. Its cells are in `runs/`.")
    return missing


def _environment(run: Run) -> str:
    """The environment of a run that left out that stage, from what it noted of its machine."""
    profile = run.profile
    machine = run.read().get("machine")
    if not launcher.of(profile).starts_server:
        return "The server was someone else's, so its environment is not known.\n"
    if not machine:
        return "The run found no engine, so it has no environment.\n"
    variables = privacy.mask_variables(snapshot.variables(run) | profile.engine.env)
    lines = ["As the run noted it:"]
    lines += [f"{name:24}  {value}" for name, value in (machine | variables).items() if value]
    if pinning.machine(profile) and not pinning.moved(run, profile):
        python = engines.find(profile.engine)
        report = environment.collect(python, profile.study, image=engines.in_image(profile))
        lines += ["", "The machine when the bundle was made, with the same hardware and versions:"]
        lines.append(environment.as_text(report))
    return "\n".join(lines).rstrip() + "\n"
