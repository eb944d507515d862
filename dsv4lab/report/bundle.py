"""A run as a reproduction folder, laid out like the DSW study's. It holds no weights."""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import yaml

from dsv4lab import experiments, workspace
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json, expand, section
from dsv4lab.base.privacy import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.profile import secret_flags
from dsv4lab.report import documents, published, site, summary, wheel
from dsv4lab.report.bundle_settings import Portable, portable
from dsv4lab.report.choice import Choice
from dsv4lab.runs import Run
from dsv4lab.server import engines, environment, provenance, snapshot

SCRIPTS = Path(__file__).parent / "bundle_scripts"
VARIABLES = ('"$python"', '"$work/model"', '"${PORT:-8000}"')  # of start_server.sh
COPY = re.compile(r"files/\w+-\d+/")  # where the bundle keeps a file that a flag names
HOME = re.compile(r"""(?<=['":])~(?=/)""")  # in a quoted word: at its start, in JSON or in a list


def _scrubbed(path: Path, scrub: Scrubber) -> bytes:
    data = path.read_bytes()
    if path.suffix in (".png", ".svg"):
        return data
    if path.suffix not in (".json", ".jsonl", ".ipynb"):
        return scrub(data.decode(errors="replace")).encode()
    lines = []
    for text in data.split(b"\n") if path.suffix == ".jsonl" else [data]:
        try:
            lines.append(json.dumps(scrub.data(json.loads(text))) + "\n")
        except ValueError:
            continue  # torn by a kill
    return "".join(lines).encode()


def _copy_notebooks(run: Run, out: Path, scrub: Scrubber) -> Iterator[str]:
    """Copy each stage's notebook, which the user may have written or edited. Yields what lacks."""
    ran = [name for name, state in run.read()["stages"].items() if state["status"] != "skipped"]
    for name in ran:
        if source := experiments.every(name)[name].source():
            files.write(out / "notebooks" / source.name, wheel.cleaned(source, scrub))
        else:
            yield f"The stage `{name}` has no notebook. Its cells are in `runs/`."


def _quote(word: object) -> str:
    """A word for the scripts. The shell fills in the reader's home, and the bundle's own folder."""
    if word in VARIABLES:
        return str(word)
    if COPY.match(text := str(word)):
        return f'"$here"/{shlex.quote(text)}'
    return HOME.sub("""'"$HOME"'""", secret_flags.quoted(text))


def _scripts(run: Run, made: Portable, patched: list[Json] | None, **given: Any) -> dict[str, str]:
    profile, (python, model, port) = run.profile, VARIABLES
    loader = jinja2.FileSystemLoader(SCRIPTS)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["quote"] = _quote
    engine = profile.engine.model_copy(update={"flags": section(made.settings, "engine", "flags")})
    moved = profile.model_copy(update={"engine": engine})
    argv = engines.argv(moved, python, model, "127.0.0.1", port) if profile.launches else []
    given |= {
        "run": made.scrub(run.name),
        "info": run.read(),
        "engine": engine,
        "argv": [made.scrub(word) for word in argv],
        "env": section(made.settings, "engine", "env"),
        "overrides": made.scrub(json.dumps(profile.model.overrides)),
        "patched": patched,
        "own_tables": profile.patches.gemm_tables,
        "only": _stages(run),
        "is_local": profile.model.source == "local",
        "made": made,
    }
    names = templates.list_templates(["sh", "md"])
    return {name: templates.get_template(name).render(given) for name in names}


def _environment(run: Run) -> str:
    """The environment of a run that left out that stage, from what it noted of its machine."""
    if not run.profile.launches:
        return "The server was someone else's, so its environment is not known.\n"
    if not (machine := run.read().get("machine")):
        return "The run found no engine, so it has no environment.\n"
    noted = privacy.mask_variables(snapshot.variables(run) | run.profile.engine.env)
    lines = [f"{name:24}  {value}" for name, value in (machine | noted).items() if value]
    if provenance.machine(run.profile) and not provenance.moved(run, run.profile):
        python, image = engines.find(run.profile.engine), engines.in_image(run.profile)
        report = environment.collect(python, run.profile.study, image=image)
        lines += ["", "The machine when the bundle was made, with the same hardware and versions:"]
        lines.append(environment.as_text(report))
    return "\n".join(["As the run noted it:", *lines]).rstrip() + "\n"


def _stages(run: Run) -> list[str]:
    """The words that choose the run's stages, with those that fetch and patch on a new machine."""
    names = [name for name in summary.only(run) if experiments.find(name).source()]
    first = [name for name, stage in experiments.every().items() if stage.prepares]
    return ["--only", ",".join(dict.fromkeys([*first, *names]))] if names else []


def _patches(run: Run) -> list[Json] | None:
    """The run's patched files. None if it started no server, and there is no vLLM to look at."""
    patched = summary.overlay(run)
    if patched is None and snapshot.was_started(run):
        raise BadInput(
            f"The run {run.name} did not store its patches, and the vLLM and the weights here are "
            "not those that it ran on. Bundle it where it ran, or run it again."
        )
    return patched


def _fill(run: Run, out: Path) -> list[str]:
    scrub, patched = documents.scrubber(run), _patches(run)
    copy = Run(out / "runs" / scrub(run.name))
    for path in sorted(run.path.rglob("[!.]*")):
        is_trace = path.is_relative_to(run.path / "traces")  # large, and cannot be scrubbed
        if path.is_file() and not path.is_symlink() and not is_trace:
            is_code = path.is_relative_to(run.path / "patches")  # it was checked for keys when read
            content = path.read_bytes() if is_code else _scrubbed(path, scrub)
            files.write(copy.path / path.relative_to(run.path), content)
    for folder in ("patches", "figures"):
        (out / folder).mkdir()
    for figure in copy.path.glob("stages/*/figure-*"):
        name = f"{figure.parent.name}-{figure.name.removeprefix('figure-')}"
        shutil.copyfile(figure, out / "figures" / name)
    for file in patched or ():
        files.write(out / "patches" / f"{file['path'].replace('/', '--')}.diff", file["diff"])
    if (report := copy.path / "env_report.txt").exists():
        shutil.copyfile(report, out / report.name)
    else:
        files.write(out / report.name, scrub(_environment(run)))
    made = portable(run, out)
    made.missing += _copy_notebooks(run, out, scrub)
    text = yaml.safe_dump(made.settings, sort_keys=False, allow_unicode=True)
    files.write(out / "profile.yaml", text)
    ours = {"wheel": wheel.write(out / "workbench").name, "version": workspace.version()}
    needed = sorted({*secret_flags.VARIABLE.findall(text), *made.secrets})
    for name, text in _scripts(run, made, patched, secrets=needed, **ours).items():
        path = out / (f"scripts/{name}" if name.endswith(".sh") else name)
        files.write(path, text)
        path.chmod(0o755 if name.endswith(".sh") else 0o644)
    site.build(out / "reports", [copy, *map(published.run, published.names())], [])
    listed = [path for path in sorted(out.rglob("[!.]*")) if path.is_file()]
    contents = ((str(path.relative_to(out)), path.read_bytes()) for path in listed)
    files.write(out / "SHA256SUMS", files.checksums(contents))
    return made.missing


def write(run: Run, out: Path) -> Path:
    """Write the bundle, unless something in it looks like a credential."""
    out = expand(out).absolute()
    files.require_ours(out, None, "a bundle")
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "bundle")).mkdir()
        for lack in _fill(run, draft):
            print(f"Warning: {lack}")
        privacy.require_clean(draft, "The bundle", Choice.stored().allow)
        with files.writing(out):
            out.mkdir(parents=True, exist_ok=True)
            for path in draft.iterdir():
                shutil.move(path, out)
    return out
