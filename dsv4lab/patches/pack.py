"""An overlay pack: whole replacement files, laid out like the MI300X study's repository."""

from __future__ import annotations

import csv
import hashlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from dsv4lab import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches.install import Install, parse_version
from dsv4lab.profile import document

MAX_FILE_BYTES = 256 << 20
COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
IN_PACKAGES = re.compile(r"/.*?/(?:site|dist)-packages/(.+)")
IMAGE_VERSIONS = {
    "sha256:e68d18b2ba50298661bfc49baf01158fbf036645c2362cccf3e8a7a79fe6c69a": (
        "0.26.1rc1.dev229+g124154a88.rocm723"
    ),
}
# By target: the start of the first release's SHA-256, the fork's commit that mends it, and the
# defect.
FIRST_RELEASE = {
    "vllm/model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py": (
        "ed41727ed8ff7fab",
        "6391290",
        "its fused SiLU omits the model's swiglu_limit, which can give junk output",
    ),
    "aiter/ops/triton/gluon/pa_mqa_logits.py": (
        "36bc2dc1d5b92baa",
        "d392991",
        "its 64-bit offsets miss the pipeline that production selects, "
        "so caches past 2 GiB are misread",
    ),
}
FORK = "github.com/Vercantez/deepseek-v4-flash-mi300x"


@dataclass
class Pack:
    files: dict[str, bytes] = field(default_factory=dict)  # by path in the overlay
    variables: dict[str, str] = field(default_factory=dict)  # each names one of those paths
    warnings: list[Sentence] = field(default_factory=list)


def read(
    folder: Path,
    install: Install,
    gpu: str | None,
    compute_units: int | None,
    made_for: str | None = None,
) -> Pack:
    """The pack's files, once all of it has been checked against this machine."""
    if not folder.is_dir():
        raise BadInput(f"The overlay pack {folder} is not a folder.")
    verified = _verified(folder)
    service = _service(folder)
    _check_version(str(service.get("image")), made_for, install)
    named = {path: name for name, path in _variables(service).items()}
    pack = Pack()
    for source, target in _mounts(service):
        inside = IN_PACKAGES.fullmatch(target)
        if not inside and not target.endswith(".csv"):
            continue  # a cache folder or an entrypoint, which only a container needs
        path = inside[1] if inside else f"tuning/{PurePosixPath(target).name}"
        if (
            ".." in target.split("/")
            or "/" not in path
            or not path.partition("/")[0].isidentifier()
        ):
            raise BadInput(f"The pack's target {target} is not inside a package.")
        content = verified.get(_inside(folder, source))
        if content is None:
            raise BadInput(f"The pack mounts {source}, which its SHA256SUMS does not list.")
        if path.endswith(".csv"):
            pack.warnings += _check_table(source, content, gpu, compute_units)
        if inside and not install.unseen and not install.root(package := path.partition("/")[0]):
            text = "The pack's {file} is left out, because {package} is not installed."
            pack.warnings.append(say(text, file=source, package=package))
            continue
        pack.files[path] = content
        if target in named:
            pack.variables[named[target]] = path
    if not pack.files:
        raise BadInput(f"The compose file of {folder} mounts no file of an installed package.")
    pack.warnings = list(dict.fromkeys([*_known_defects(pack.files), *pack.warnings]))
    return pack


def _inside(folder: Path, name: str) -> Path:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise BadInput(f"The pack's path {name} leaves the pack.")
    return path


def _verified(folder: Path) -> dict[Path, bytes]:
    """What is used later is the very bytes that were hashed."""
    found, wrong = {}, []
    lines = files.read_text(_inside(folder, "SHA256SUMS"), 1 << 20).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if not (entry := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?([^\0]+)", line)):
            raise BadInput(f"The pack's SHA256SUMS, line {number}, is not a checksum and a name.")
        path = _inside(folder, entry[2])
        if not path.is_file():
            wrong.append(f"{entry[2]} is missing")
        elif path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"The pack's {entry[2]} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        elif hashlib.sha256(content := path.read_bytes()).hexdigest() != entry[1].lower():
            wrong.append(f"{entry[2]} differs")
        else:
            found[path] = content
    if wrong:
        raise BadInput(f"The pack does not match its SHA256SUMS: {'; '.join(wrong[:10])}.")
    return found


def _service(folder: Path) -> Json:
    name = next((name for name in COMPOSE_NAMES if (folder / name).exists()), COMPOSE_NAMES[0])
    compose = document.parse(files.read_text(_inside(folder, name), document.MAX_BYTES), name)
    services = compose.get("services") if isinstance(compose, dict) else None
    service = services.get("inference") if isinstance(services, dict) else None
    if not isinstance(service, dict):
        raise BadInput(f"The pack's {name} has no service named inference.")
    return service


def image_version(image: str) -> str | None:
    tag = re.search(r":v(\d+\.\d+\.\d+)(@|$)", image)
    return IMAGE_VERSIONS.get(image.rpartition("@")[2]) or (tag[1] if tag else None)


def _check_version(image: str, made_for: str | None, install: Install) -> None:
    version = image_version(image) or made_for
    if version is None:
        raise BadInput(
            f"The pack is made for the image {image}, whose vLLM version is not known. "
            "State it with patches.pack_version (--pack-version)."
        )
    if parse_version(version).public != install.version.public:
        raise BadInput(
            f"The pack is made for vLLM {version}, and this is {install.version}. Its files "
            "replace whole modules, so they fit that one version only."
        )


def _variables(service: Json) -> dict[str, str]:
    given: Any = service.get("environment") or {}
    pairs = (
        given.items() if isinstance(given, dict) else (str(v).partition("=")[::2] for v in given)
    )
    return {str(name): str(value) for name, value in pairs}


def _mounts(service: Json) -> Iterator[tuple[str, str]]:
    for volume in service.get("volumes") or ():
        if isinstance(volume, dict):
            yield str(volume.get("source")), str(volume.get("target"))
        elif len(parts := str(volume).split(":")) > 1:
            yield parts[0], parts[1]


def _check_table(
    name: str, content: bytes, gpu: str | None, compute_units: int | None
) -> list[Sentence]:
    try:
        text = io.StringIO(content.decode("utf-8-sig"))
        rows = list(csv.DictReader(text, skipinitialspace=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadInput(f"The pack's table {name} cannot be read: {error}.") from None
    units, cards = ({(row.get(c) or "").strip() for row in rows} - {""} for c in ("cu_num", "gfx"))
    if not units:
        raise BadInput(f"The pack's table {name} has no cu_num column.")
    tuned = ", ".join(sorted(units))
    if cards and gpu and gpu not in cards:
        raise BadInput(f"The pack's table {name} is for {', '.join(sorted(cards))}, not {gpu}.")
    if compute_units is None:
        said = "The pack's tables are for {units} compute units, and this GPU's count is not known."
        return [say(said, units=tuned)]
    if str(compute_units) not in units:
        raise BadInput(
            f"The pack's table {name} is tuned for {tuned} compute units, "
            f"and this GPU has {compute_units}."
        )
    return []


def _known_defects(supplied: dict[str, bytes]) -> Iterator[Sentence]:
    for path, (sha256, commit, defect) in FIRST_RELEASE.items():
        if path in supplied:
            facts = {
                "file": PurePosixPath(path).name,
                "defect": say(defect),
                "commit": commit,
                "fork": FORK,
            }
            if hashlib.sha256(supplied[path]).hexdigest().startswith(sha256):
                yield say(
                    "The pack's {file} is its first release: {defect}. "
                    "Commit {commit} of {fork} mends it.",
                    **facts,
                )
            else:
                yield say(
                    "Check that the pack's {file} has commit {commit} of {fork}. "
                    "In the first release {defect}.",
                    **facts,
                )
