"""A run as a reproduction folder, laid out like the DSW study's. It holds no weights."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import yaml

from dsv4lab import experiments, files, privacy, workspace
from dsv4lab.errors import BadInput
from dsv4lab.files import Json, expand, section
from dsv4lab.patches import pack
from dsv4lab.privacy import Scrubber
from dsv4lab.profile import change, holders, secret_flags, values
from dsv4lab.report import published, site, summary, wheel
from dsv4lab.report.choice import Choice
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import engines, provenance

SCRIPTS = Path(__file__).parent / "bundle_scripts"
OF_THIS_MACHINE = (
    *("model.run_dir", "engine.python", "patches.vllm_dir", "ray.address"),
    *("profiling.against", "accuracy.against", "gemms.logs", "gemms.traces"),
)
COPIED = (  # the files and folders that these settings name
    *("patches.pack", "patches.gemm_tables", "tool_calls.files", "needle.text"),
    *("profiling.rules", "accuracy.data_dir"),
)
MAX_COPIED_BYTES = 256 << 20  # of one of them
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


def _portable(run: Run) -> Json:
    """The run's settings, with the seed and revision that give the same trials and weights."""
    profile = run.profile
    portable: dict[str, object] = dict.fromkeys(OF_THIS_MACHINE)
    if profile.model.source != "local":
        portable["model.dir"] = None
    if (given := summary.parameters(run)).get("needle.seed", profile.needle.seed) is None:
        portable["needle.seed"] = run.seed
    if profile.model.source == "huggingface" and (pin := Results(run, "download").fact("revision")):
        portable["model.revision"] = pin
    settings = change(profile, given | portable).model_dump(mode="json", exclude_defaults=True)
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
    return settings


def _copy(path: Path, target: Path, is_pack: bool) -> None:
    """Copy what a setting names as it is, since a change would change the results."""
    if is_pack and path.is_dir():
        for name, content in pack.contents(path).items():
            files.write(target / name, content)
        return
    held = [each for each in path.rglob("[!.]*") if each.is_file()] if path.is_dir() else [path]
    if sum(each.stat().st_size for each in held) > MAX_COPIED_BYTES:
        raise BadInput(f"It is over the limit of {MAX_COPIED_BYTES:,} bytes.")
    for each in held:
        files.write(target / each.relative_to(path), each.read_bytes())


def _copy_named(settings: Json, out: Path) -> Iterator[str]:
    """Copy the files that the settings name, and point at the copies. Yields what is missing."""
    places: dict[Path, str] = {}
    for dotted in COPIED:
        name, is_list = dotted.partition(".")[0], dotted in values.KEYS["path_lists"]
        for holder, key in holders(settings, dotted):
            given: Any = values.paths(holder[key]) if is_list else [holder[key]]
            paths = [Path(each) for each in given if each]
            for path in (path for path in paths if path not in places):
                places[path] = place = f"files/{name}-{len(places) + 1}/{path.name}"
                try:
                    _copy(path, out / place, dotted == "patches.pack")
                except (OSError, BadInput) as error:
                    yield f"`{dotted}` could not be copied, and belongs in `{place}`. {error}"
            if copies := [places[path] for path in paths]:
                holder[key] = copies if is_list else copies[0]


def _copy_notebooks(run: Run, out: Path, scrub: Scrubber) -> Iterator[str]:
    """Copy each stage's notebook, which the user may have written or edited. Yields what lacks."""
    ran = [name for name, state in run.read()["stages"].items() if state["status"] != "skipped"]
    for name in ran:
        if source := experiments.every(name)[name].source():
            files.write(out / "notebooks" / source.name, wheel.cleaned(source, scrub))
        else:
            yield f"The stage `{name}` has no notebook. Its cells are in `runs/`."


def _scripts(run: Run, scrub: Scrubber, **given: object) -> dict[str, str]:
    def quote(word: object) -> str:
        return str(word) if word in VARIABLES else secret_flags.quoted(scrub(str(word)))

    profile, (python, model, port) = run.profile, VARIABLES
    loader = jinja2.FileSystemLoader(SCRIPTS)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["quote"] = quote
    given |= {
        "run": scrub(run.name),
        "engine": profile.engine,
        "patched": summary.patched_files(run),
    }
    given |= {"own_tables": profile.patches.gemm_tables, "info": run.read()}
    given["env"] = privacy.mask_variables(profile.engine.env)
    given["overrides"] = json.dumps(profile.model.overrides)
    given["argv"] = profile.launches and engines.argv(profile, python, model, "127.0.0.1", port)
    given |= {"only": _stages(run), "is_local": profile.model.source == "local"}
    return {n: templates.get_template(n).render(given) for n in templates.list_templates()}


def _stages(run: Run) -> list[str]:
    """The words that choose the run's stages, with those that fetch and patch on a new machine."""
    names = [name for name in summary.only(run) if experiments.find(name).source()]
    first = [name for name, stage in experiments.every().items() if stage.prepares]
    return ["--only", ",".join(dict.fromkeys([*first, *names]))] if names else []


def _fill(run: Run, out: Path) -> list[str]:
    scrub = run.scrubber()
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
    for file in summary.patched_files(run):
        files.write(out / "patches" / f"{file['path'].replace('/', '--')}.diff", file["diff"])
    report, none = copy.path / "env_report.txt", "The run did not record its environment.\n"
    files.write(out / "env_report.txt", report.read_bytes() if report.exists() else none)
    settings = _portable(run)
    if env := section(settings, "engine", "env"):  # an older run may have stored a secret there
        masked = privacy.mask_variables(env)
        settings["engine"]["env"] = {name: env[name] for name in env if masked[name] == env[name]}
    missing = scrub.data([*_copy_named(settings, out), *_copy_notebooks(run, out, scrub)])
    text = yaml.safe_dump(scrub.data(settings), sort_keys=False, allow_unicode=True)
    files.write(out / "profile.yaml", text)
    ours = {"wheel": wheel.write(out / "workbench").name, "version": workspace.version()}
    needed = sorted(set(secret_flags.VARIABLE.findall(text)))
    for name, text in _scripts(run, scrub, missing=missing, secrets=needed, **ours).items():
        path = out / (f"scripts/{name}" if name.endswith(".sh") else name)
        files.write(path, text)
        path.chmod(0o755 if name.endswith(".sh") else 0o644)
    site.build(out / "reports", [copy, *map(published.run, published.names())], [])
    listed = [path for path in sorted(out.rglob("[!.]*")) if path.is_file()]
    contents = ((str(path.relative_to(out)), path.read_bytes()) for path in listed)
    files.write(out / "SHA256SUMS", files.checksums(contents))
    return list(missing)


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
