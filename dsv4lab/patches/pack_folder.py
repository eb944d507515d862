"""Reads the folder of an overlay pack: its checksums, and the service in its compose file.

No path in either may lead out of the folder.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput
from dsv4lab.profile.flags import spelt

MAX_FILE_BYTES = 256 << 20
COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
CHECKSUM_LINE = re.compile(r"([0-9a-fA-F]{64})\s+\*?([^\0]+)")
SET_BY_THE_WORKBENCH = ("host", "port", "served-model-name")


class Mount(NamedTuple):
    source: str  # in the pack
    target: str  # in the container


@dataclass
class Service:
    """The service `inference` of a pack's compose file."""

    image: str
    mounts: list[Mount]
    variables: dict[str, str]
    flags: dict[str, str]  # a switch has no text


def inside(folder: Path, name: str) -> Path:
    """The real path of a file that the pack names."""
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise BadInput(f"The pack's path {name} leaves the pack.")
    return path


def verified(folder: Path) -> dict[Path, bytes]:
    """The content of each file in SHA256SUMS. It is read once, so it cannot change unchecked."""
    contents = {}
    mismatches = []
    lines = files.read_text(inside(folder, "SHA256SUMS"), 1 << 20).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if not (entry := CHECKSUM_LINE.fullmatch(line)):
            raise BadInput(f"The pack's SHA256SUMS, line {number}, is not a checksum and a name.")
        checksum, name = entry.groups()
        path = inside(folder, name)
        if not path.is_file():
            mismatches.append(f"{name} is missing")
            continue
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"The pack's {name} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        contents[path] = path.read_bytes()
        if hashlib.sha256(contents[path]).hexdigest() != checksum.lower():
            mismatches.append(f"{name} differs")
    if mismatches:
        raise BadInput(f"The pack does not match its SHA256SUMS: {'; '.join(mismatches[:10])}.")
    return contents


def contents(folder: Path) -> dict[Path, bytes]:
    """The files that make up a pack, by their paths within it."""
    paths = [inside(folder, name) for name in ("SHA256SUMS", *COMPOSE_NAMES, "LICENSE", "NOTICE")]
    whole = verified(folder) | {path: path.read_bytes() for path in paths if path.is_file()}
    return {path.relative_to(folder.resolve()): content for path, content in whole.items()}


def service(folder: Path) -> Service:
    name = next((name for name in COMPOSE_NAMES if (folder / name).exists()), COMPOSE_NAMES[0])
    text = files.read_text(inside(folder, name), values.MAX_BYTES)
    written = files.section(values.parse(text, name, foreign=True), "services", "inference")
    if not written:
        raise BadInput(f"The pack's {name} has no service named inference.")
    return Service(
        str(written.get("image")), _mounts(written), _variables(written), _flags(written)
    )


def _mounts(service: Json) -> list[Mount]:
    mounts = []
    for volume in service.get("volumes") or ():
        if isinstance(volume, dict):
            mounts.append(Mount(str(volume.get("source")), str(volume.get("target"))))
        elif ":" in str(volume):
            source, target, *_ = str(volume).split(":")
            mounts.append(Mount(source, target))
    return mounts


def _variables(service: Json) -> dict[str, str]:
    environment = service.get("environment") or {}
    if isinstance(environment, dict):
        return {str(name): str(value) for name, value in environment.items()}
    entries = [str(entry).partition("=") for entry in environment]
    return {name: value for name, _, value in entries}


def _flags(service: Json) -> dict[str, str]:
    command = service.get("command") or []
    words = command if isinstance(command, list) else str(command).split()
    flags: dict[str, str] = {}
    for word in map(str, words):
        if re.match("--?[A-Za-z]", word):
            name, _, value = word.partition("=")
            flags[spelt(name)] = value
        elif flags:
            last_flag = next(reversed(flags))
            flags[last_flag] += word
    return {name: value for name, value in flags.items() if name not in SET_BY_THE_WORKBENCH}
