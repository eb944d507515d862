"""A bundle's shell scripts and its README, from the templates in bundle_scripts/."""

import functools
import json
import re
import shlex
from pathlib import Path

import jinja2

from dsv4lab import experiments, workspace
from dsv4lab.base import files, search_paths
from dsv4lab.base.files import Json, section
from dsv4lab.profile import secret_flags
from dsv4lab.report import presentation, reproduction
from dsv4lab.report.bundle_settings import Portable
from dsv4lab.runs import Run
from dsv4lab.server import engines, launcher

TEMPLATES = Path(__file__).parent / "bundle_scripts"
# Variables of start_server.sh, which stand in the engine's command line as they are.
PYTHON = '"$python"'
MODEL = '"$work/model"'
PORT = '"${PORT:-8000}"'
COPY = re.compile(r"files/\w+-\d+/")  # where the bundle keeps a file that a flag names
HOME = re.compile(r"""(?<=['":])~(?=/)""")  # in a quoted word: at its start, in JSON or in a list


def write(run: Run, portable: Portable, patched: list[Json] | None, wheel: Path) -> None:
    """Write them into the bundle. `patched` are the run's patched files, if they are known."""
    scripts = [each.script for each in presentation.every() if each.script]
    values = _values(run, portable)
    values.update(patched=patched, wheel=wheel.name, scripts=scripts)

    of_experiments = {each.path.name: files.as_text(each.path.read_bytes()) for each in scripts}
    templates = templates_with(jinja2.DictLoader(of_experiments))
    for name in templates.list_templates(["sh"]):
        path = portable.out / "scripts" / name
        files.write(path, templates.get_template(name).render(values))
        path.chmod(0o755)
    readme = portable.out / "README.md"
    files.write(readme, templates.get_template(readme.name).render(values))
    readme.chmod(0o644)


def templates_with(more: jinja2.BaseLoader) -> jinja2.Environment:
    """The bundle's templates, and `more`, which come first."""
    loader = jinja2.ChoiceLoader([more, jinja2.FileSystemLoader(TEMPLATES)])
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["quote"] = quote
    templates.globals["assignment"] = functools.partial(search_paths.assignment, quote=quote)
    return templates


def _values(run: Run, portable: Portable) -> Json:
    """What the templates say of the run."""
    profile = run.profile
    flags = section(portable.settings, "engine", "flags")
    engine = profile.engine.model_copy(update={"flags": flags})
    argv = []
    if launcher.of(profile).starts_server:
        moved = profile.model_copy(update={"engine": engine})
        argv = engines.argv(moved, PYTHON, MODEL, "127.0.0.1", PORT)
    placeholders = secret_flags.VARIABLE.findall(portable.as_yaml())
    return {
        "run": portable.scrub(run.name),
        "info": run.read(),
        "version": workspace.version(),
        "engine": engine,
        "argv": [portable.scrub(word) for word in argv],
        "env": section(portable.settings, "engine", "env"),
        "overrides": portable.scrub(json.dumps(profile.model.overrides)),
        "own_tables": profile.patches.gemm_tables,
        "only": _only_option(run),
        "is_local": profile.model.source == "local",
        "secrets": sorted({*placeholders, *portable.secrets}),
        "missing": portable.missing,
        "supplied": portable.supplied,
    }


def _only_option(run: Run) -> list[str]:
    """The words that choose the run's stages, with those that fetch and patch on a new machine."""
    chosen = [name for name in reproduction.only(run) if experiments.find(name).source()]
    if not chosen:
        return []
    preparing = [name for name, stage in experiments.every().items() if stage.prepares]
    return ["--only", ",".join(dict.fromkeys(preparing + chosen))]


def quote(word: object) -> str:
    """A word for the scripts. The shell fills in the reader's home, and the bundle's own folder."""
    text = str(word)
    if text in (PYTHON, MODEL, PORT):
        return text
    if COPY.match(text):
        return f'"$here"/{shlex.quote(text)}'
    return HOME.sub("""'"$HOME"'""", secret_flags.quoted(text))
