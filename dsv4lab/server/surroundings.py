"""What reaches our own engine besides its profile: exported variables, its source, its files.

A run is tied to these at its first request, in run.json:

    {"$VLLM_ROCM_USE_AITER": "1", "the source of vllm": "9f2c41d07be3a6c8", ...}

They are no part of a record's id. When one changes, the server is another, and needs another run.
"""

import contextlib
import hashlib
import os
import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import files, privacy
from dsv4lab.conclusion import joined, say
from dsv4lab.errors import BadInput
from dsv4lab.profile import Profile
from dsv4lab.runs import Run
from dsv4lab.server import engines, environment, patching, weights

OF_THE_STACK = re.compile(
    r"(VLLM|AITER|HIP|HIPBLASLT|HSA|ROCM|ROCR|ROCBLAS|TENSILE|MIOPEN|RCCL|NCCL|AMD|AMDGCN|GPU|CK"
    r"|FLYDSL|TRITON|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|ATEN|CUDA|CUBLAS|CUDNN|FLASHINFER|OMP"
    r"|MKL|ONEDNN|DNNL|TRANSFORMERS|SAFETENSORS|DSV4LAB_EMULATED)(_|$)"
    r"|(PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD)$"
)
# These say where a process runs, logs and caches. They differ from one shell to the next.
OF_THE_SHELL = re.compile(
    r"(PYTEST|XDG|CONDA|RAY|OTEL|HF|AWS|KUBERNETES|MODELSCOPE|PIP|UV)(_|$)"
    r"|(HOME|PATH|PWD|USER|SHELL|TERM|LANG|TMPDIR|HOSTNAME|CI|BRANCH|COLUMNS|DO_NOT_TRACK)$"
    r"|.*(_VISIBLE_DEVICES|_COLOR|_CACHE_DIR|_CACHE_ROOT|_PORT|_HOST_IP|_USAGE_STATS|_PROXY)$"
    r"|.*(_LOGGING|_LOG_LEVEL|_VERBOSITY|NCCL_DEBUG)",
    re.IGNORECASE,
)
READS_A_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?[(\[]|getenv\()\s*["'](\w+)""")
SOURCE = (".py", ".json", ".csv", ".jinja", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".co", ".so")
SETTINGS_FILES = (".json", ".jinja", ".jinja2", ".j2", ".yaml", ".yml", ".py", ".model")
BUILT_WHILE_SERVING = ("__pycache__", "build")
WHOLE_BYTES = 16 << 20  # of a larger file, only the size and this much of the end count
ONE_INSTALL_S = 600  # the files of one installation are written within this time


@dataclass(frozen=True)
class Source:
    """A package's folder, as it was when it was read."""

    listing: str  # a digest of its files' names, sizes and times
    digest: str  # of their content, which a new installation of the same release keeps
    variables: list[str]  # that its Python reads
    edited_at: float  # when a file was last changed after the installation, or 0


_last_seen: dict[str, Source] = {}  # by folder, in this process


def of(profile: Profile, base: Profile) -> dict[str, str]:
    """All that reaches this profile's engine now. `base` is its run's own profile."""
    found = of_the_source(profile, base)
    exported = variables(base)
    found |= _named(exported)
    for name, path in _files(profile, base, exported).items():
        found[name] = _digest(_content(path))
    return found


def of_the_source(profile: Profile, base: Profile) -> dict[str, str]:
    python = engines.find(profile.engine)
    whose = "" if python == engines.find(base.engine) else f" in {python}"
    return {f"the source of {name}{whose}": each.digest for name, each in sources(profile).items()}


def variables(profile: Profile, exported: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The exported variables that can change what the engine computes. Keys are left out."""
    if engines.find(profile.engine) is None:  # a container inherits none
        return {}
    last_read = (_last_seen.get(folder) or _source(folder) for folder in _folders(profile).values())
    read = {name for source in last_read for name in source.variables}
    read |= _read_by_own_patches(profile)
    found = {}
    for name, value in sorted(exported.items()):
        reaches_it = OF_THE_STACK.match(name) or name in read
        left_out = name in profile.engine.env or OF_THE_SHELL.match(name) or privacy.is_secret(name)
        if reaches_it and not left_out:
            found[name] = value
    return found


def sources(profile: Profile) -> dict[str, Source]:
    return {name: _source(folder) for name, folder in _folders(profile).items()}


def _folders(profile: Profile) -> dict[str, str]:
    """The packages that compute the model, by name. A container's lie in its image."""
    python = engines.find(profile.engine)
    if python is None:
        return {}
    described = engines.describe(python)
    folders = described.get("folders", {})
    if not engines.is_vllm(profile):
        folders = {"transformers": described.get("transformers_folder")}
    return {name: folder for name, folder in folders.items() if folder and Path(folder).is_dir()}


def pin(run: Run, profile: Profile) -> None:
    """Tie the run to whatever of this it is not tied to yet."""
    now = of(profile, run.profile)
    with run.editing() as info:
        info["surroundings"] = now | info.get("surroundings", {})


def changed(run: Run, profile: Profile) -> str | None:
    """How the engine's surroundings differ from those that the run's answers came from."""
    info = run.read()
    if "surroundings" not in info and not run.records.of("launch"):
        return None
    now = of(profile, run.profile)
    then = info["surroundings"] if "surroundings" in info else _as_last_known(run, profile, now)
    differences = []
    for name in sorted(then | now):
        if then.get(name) == now.get(name):
            continue
        if name.startswith("$"):
            before = then.get(name, say("not set"))
            after = now.get(name, say("not set"))
            differences.append(
                say("{name} was {before} and is {after}", name=name[1:], before=before, after=after)
            )
        elif name in then and name in now:  # the others are those of a sweep's other arms
            differences.append(say("{name} has been edited", name=name))
    return joined(differences, "{first}; {second}") if differences else None


def digest(profile: Profile) -> str:
    """A name for all of this, by which a running server is known to be up to date."""
    return files.digest(of(profile, profile))


def require_unchanged(run: Run, profile: Profile) -> None:
    if how := changed(run, profile):
        raise BadInput(
            f"The run {run.name} measured another server: {how}. Undo that, or open the lab "
            "again without naming a run."
        )


def _named(exported: dict[str, str]) -> dict[str, str]:
    return {f"${name}": value for name, value in privacy.mask_variables(exported).items()}


def _as_last_known(run: Run, profile: Profile, now: dict[str, str]) -> dict[str, str]:
    """The surroundings of a run that stored none, going by its report and the files' times."""
    then = dict(now)
    report = run.path / "env_report.json"
    if report.exists():
        for name in filter(environment.RELEVANT.match, variables(run.profile)):
            del then[f"${name}"]
        then |= _named(variables(run.profile, files.read_json(report).get("variables", {})))
    last_start = run.records.of("launch")[-1]["time"]
    for name, source in sources(profile).items():
        if source.edited_at > last_start:
            then[f"the source of {name}"] = "as installed"
    return then


def _files(profile: Profile, base: Profile, exported: dict[str, str]) -> dict[str, Path]:
    """The model's small files, such as its tokenizer, and those that a flag or variable names."""
    folder = weights.location(profile.model)
    whose = "the model" if folder == weights.location(base.model) else str(folder)
    found = {f"{path.name} of {whose}": path for path in sorted(folder.glob("[!.]*"))}
    found.pop(f"config.json of {whose}", None)  # it is part of the records' ids
    named = [*profile.engine.flags.values(), *profile.engine.env.values()]
    for value in (*named, *exported.values()):
        if isinstance(value, str) and value.startswith("/"):
            found[value] = Path(value)
    return {
        name: path
        for name, path in found.items()
        if path.suffix in SETTINGS_FILES and path.is_file()
    }


def _read_by_own_patches(profile: Profile) -> set[str]:
    survey = None
    with contextlib.suppress(BadInput):  # the preflight reports it
        survey = patching.plan(profile) if profile.patches.files else None
    texts = survey.own.portable.values() if survey else ()
    return {name for text in texts for name in _variables_in(text)}


def _variables_in(code: str | bytes) -> list[str]:
    content = code.encode() if isinstance(code, str) else code
    return [name.decode() for name in READS_A_VARIABLE.findall(content)]


def _source(folder: str) -> Source:
    """Read a package. Its content is read only when the files' sizes or times have changed."""
    stats = sorted(_stats(folder))
    listing = files.digest(stats)
    cached = workspace.cache() / "sources" / f"{files.digest(folder)}.json"
    source = None
    with contextlib.suppress(BadInput, TypeError):
        source = Source(**files.read_json(cached))
    if source is None or source.listing != listing:
        source = _read(folder, stats, listing)
        files.write_json(cached, asdict(source))
    if _last_seen.get(folder, source).digest != source.digest:
        patching.forget()
    _last_seen[folder] = source
    return source


def _stats(folder: str, inner: str = "") -> Iterator[tuple[str, int, int]]:
    """Each source file's path within the folder, its size, and its time in nanoseconds."""
    is_jit = inner.endswith("/jit")  # where AITER keeps the modules that it builds
    for entry in list(os.scandir(folder + inner)):
        path = f"{inner}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            if entry.name not in BUILT_WHILE_SERVING:
                yield from _stats(folder, path)
        elif path.endswith(SOURCE) and entry.is_file() and not (is_jit and path.endswith(".so")):
            stat = entry.stat()
            yield path, stat.st_size, stat.st_mtime_ns


def _read(folder: str, stats: list[tuple[str, int, int]], listing: str) -> Source:
    digests = []
    names = set()
    for path, size, _ in stats:
        content = _content(Path(folder + path))
        digests.append((path, size, _digest(content)))
        if path.endswith(".py") and (b"environ" in content or b"getenv" in content):
            names.update(_variables_in(content))
    times = [nanoseconds / 1e9 for _, _, nanoseconds in stats] or [0.0]
    is_edited = max(times) > statistics.median(times) + ONE_INSTALL_S
    return Source(listing, files.digest(digests), sorted(names), max(times) if is_edited else 0.0)


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - WHOLE_BYTES, 0))
        return file.read()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
