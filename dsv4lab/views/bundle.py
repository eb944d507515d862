"""A run as a reproduction folder, laid out like the DSW study's. It holds no weights."""

from __future__ import annotations

import json
import shlex
import shutil
from pathlib import Path

import jinja2
import yaml

from dsv4lab import files
from dsv4lab.errors import BadInput
from dsv4lab.files import expand
from dsv4lab.prepare import download
from dsv4lab.profile import change
from dsv4lab.runs import Run
from dsv4lab.serving import arguments
from dsv4lab.views import site
from dsv4lab.views.exhibits import Exhibits
from dsv4lab.views.scrubbing import Scrubber

SCRIPTS = Path(__file__).parent / "bundle_scripts"
OF_THIS_MACHINE = ("model.run_dir", "engine.python", "patches.vllm_dir")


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


def _profile(run: Run, scrub: Scrubber) -> str:
    """With the run's seed and revision, so that it asks the same trials of the same weights."""
    profile = run.profile
    portable: dict[str, object] = dict.fromkeys(OF_THIS_MACHINE)
    if profile.model.source != "local":
        portable["model.dir"] = None
    if profile.needle.seed is None:
        portable["needle.seed"] = run.read()["seed"]
    for receipt in (
        Exhibits(run, "download").rows("model") if profile.model.source == "huggingface" else ()
    ):
        portable["model.revision"] = receipt["revision"]
    for state in run.read()["stages"].values():
        portable |= state.get("parameters", {})
    settings = change(profile, portable).model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump(scrub.data(settings), sort_keys=False, allow_unicode=True)


def _scripts(run: Run, scrub: Scrubber) -> dict[str, str]:
    profile = run.profile
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SCRIPTS), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["quote"] = lambda value: shlex.quote(scrub(str(value)))
    values = {
        "run": run.name,
        "engine": profile.engine,
        "name": profile.model.served_name or download.title(profile.model),
        "overrides": json.dumps(profile.model.overrides),
        "tables": [row for row in Exhibits(run, "patches").rows("files") if "variable" in row],
        "flags": arguments.flag_words(profile.engine.flags),
    }
    return {
        name: templates.get_template(name).render(values) for name in templates.list_templates()
    }


def write(run: Run, out: Path) -> Path:
    out = expand(out).absolute()
    if out.is_file() or any(out.glob("*")):
        raise BadInput(f"{out} is not empty. Choose another folder with --out.")
    scrub, copy = Scrubber(run), Run(out / "runs" / run.name)
    for path in sorted(run.path.rglob("[!.]*")):
        if path.is_file() and not path.is_symlink():
            files.write(copy.path / path.relative_to(run.path), _scrubbed(path, scrub))
    for folder in ("patches", "figures"):
        (out / folder).mkdir()
    for figure in copy.path.glob("stages/*/figure-*"):
        shutil.copyfile(
            figure, out / "figures" / f"{figure.parent.name}-{figure.name.removeprefix('figure-')}"
        )
    patches = Exhibits(run, "patches")
    for entry in patches.read()["exhibits"]:
        if entry["kind"] == "text":
            name = entry["title"]["text"].replace("/", "--")
            files.write(out / "patches" / f"{name}.diff", patches.path(entry, "txt").read_bytes())
    report = copy.path / "env_report.txt"
    files.write(
        out / "env_report.txt",
        report.read_bytes() if report.exists() else "The run did not record its environment.\n",
    )
    files.write(out / "profile.yaml", _profile(run, scrub))
    for name, text in _scripts(run, scrub).items():
        path = out / (f"scripts/{name}" if name.endswith(".sh") else name)
        files.write(path, text)
        path.chmod(0o755 if name.endswith(".sh") else 0o644)
    site.build(out / "reports", [copy])
    listed = [path for path in sorted(out.rglob("[!.]*")) if path.is_file()]
    contents = ((str(path.relative_to(out)), path.read_bytes()) for path in listed)
    files.write(out / "SHA256SUMS", files.checksums(contents))
    return out
