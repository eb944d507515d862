"""A run as a reproduction folder, laid out like the DSW study's. It holds no weights."""

import json
import shlex
import shutil
from pathlib import Path

import jinja2
import yaml

from dsv4lab import files
from dsv4lab.files import expand
from dsv4lab.privacy import Scrubber
from dsv4lab.profile import change, value
from dsv4lab.report import site
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import engines, provenance

SCRIPTS = Path(__file__).parent / "bundle_scripts"
OF_THIS_MACHINE = ("model.run_dir", "engine.python", "patches.vllm_dir")
GIVEN_FILES = (("patches", "gemm_tables"), ("tool_calls", "files"))  # they are copied in
VARIABLES = ('"$python"', '"$work/model"', '"${PORT:-8000}"')  # of start_server.sh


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


def _patched(run: Run) -> list[files.Json]:
    return Results(run, "patches").fact("files") or provenance.kept_overlay(run)


def _given(section: str, index: int, path: Path) -> str:
    """Where a file that the profile names lies in the bundle. Its name has a meaning, and stays."""
    return f"files/{section}-{index + 1}/{path.name}"


def _profile(run: Run, scrub: Scrubber) -> str:
    """The run's profile, with the seed and revision that give the same trials and weights."""
    profile = run.profile
    portable: dict[str, object] = dict.fromkeys(OF_THIS_MACHINE)
    if profile.model.source != "local":
        portable["model.dir"] = None
    if profile.needle.seed is None:
        portable["needle.seed"] = run.seed
    if profile.model.source == "huggingface" and (pin := Results(run, "download").fact("revision")):
        portable["model.revision"] = pin
    portable |= site.parameters(run)
    settings = change(profile, portable).model_dump(mode="json", exclude_defaults=True)
    # The user's own patches are named by the run's copy of them, which lies in the bundle.
    for arm, changes in {"": {}, **profile.topk_sweep.arms}.items():
        variant = change(profile, changes)
        kept = provenance.kept_patches(run, variant)
        if kept and (not arm or variant.patches.files != profile.patches.files):
            own = [f"runs/{run.name}/patches/{kept.name}"]
            if arm:
                settings["topk_sweep"]["arms"][arm]["patches.files"] = own
            else:
                settings["patches"]["files"] = own
    for name, key in GIVEN_FILES:
        if paths := settings.get(name, {}).get(key):
            settings[name][key] = [_given(name, n, Path(path)) for n, path in enumerate(paths)]
    return yaml.safe_dump(scrub.data(settings), sort_keys=False, allow_unicode=True)


def _scripts(run: Run, scrub: Scrubber) -> dict[str, str]:
    def quote(word: object) -> str:
        return str(word) if word in VARIABLES else shlex.quote(scrub(str(word)))

    profile, (python, model, port) = run.profile, VARIABLES
    loader = jinja2.FileSystemLoader(SCRIPTS)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["quote"] = quote
    patched = _patched(run)
    values = {"run": run.name, "engine": profile.engine, "patched": patched}
    values["own_tables"] = profile.patches.gemm_tables
    values["overrides"] = json.dumps(profile.model.overrides)
    values["argv"] = profile.launches and engines.argv(profile, python, model, "127.0.0.1", port)
    return {n: templates.get_template(n).render(values) for n in templates.list_templates()}


def write(run: Run, out: Path) -> Path:
    out = expand(out).absolute()
    files.require_ours(out, None, "a bundle")
    scrub, copy = Scrubber(run.path, run.profile.model.id), Run(out / "runs" / run.name)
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
    for file in _patched(run):
        files.write(out / "patches" / f"{file['path'].replace('/', '--')}.diff", file["diff"])
    whole = change(run.profile, site.parameters(run))
    for name, key in GIVEN_FILES:
        for index, path in enumerate(map(Path, value(whole, f"{name}.{key}"))):
            if path.is_file():
                files.write(out / _given(name, index, path), scrub(files.read_text(path, 1 << 26)))
    report, none = copy.path / "env_report.txt", "The run did not record its environment.\n"
    files.write(out / "env_report.txt", report.read_bytes() if report.exists() else none)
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
