"""Whether a model's folder is whole. Only the index and the shards' headers are read."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.errors import BadInput, Failed
from dsv4lab.verdicts import Check

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
NUMBERED = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<end>-of-(?P<count>\d{1,5})\.safetensors)")
PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class FileProblem:
    file: str
    message: str
    missing: bool = False  # the file is absent, rather than damaged

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def verify(folder: Path) -> list[FileProblem]:
    """What is missing or damaged in a model's folder, one problem a file."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.")
    by_file: dict[str, FileProblem] = {}
    for problem in (*_dangling_links(folder), *_config_problems(folder), *_shard_problems(folder)):
        by_file.setdefault(problem.file, problem)
    return list(by_file.values())


def require_whole(folder: Path, cure: str = "") -> None:
    problems = verify(folder)
    if not problems:
        return
    listed = "; ".join(map(str, problems[:PROBLEMS_SHOWN]))
    if len(problems) > PROBLEMS_SHOWN:
        listed += f"; and {len(problems) - PROBLEMS_SHOWN} more"
    raise Failed(f"The weights in {folder} are not whole: {listed}.{cure}")


def as_check(problems: list[FileProblem]) -> Check:
    return Check.fact(say("the model's files"), not problems)


def not_whole(problems: list[FileProblem]) -> Conclusion:
    """The conclusion of a stage that has found these problems."""
    listed = "; ".join(map(str, problems[:PROBLEMS_SHOWN]))
    line = say("The model's files are not whole: {what}.", what=listed)
    return Conclusion([line], checks=[as_check(problems)])


def expected_shards(folder: Path) -> dict[str, set[str]]:
    """Each shard that should be there, with the tensors that the index puts in it."""
    if not (folder / INDEX).exists():
        return {name: set() for name in _shards_by_their_names(folder)}
    weight_map = files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BadInput("has no weight_map")
    shards: dict[str, set[str]] = defaultdict(set)
    for tensor, name in weight_map.items():
        shards[str(name)].add(tensor)
    for name in shards:
        if name.startswith("/") or ".." in name.split("/"):
            raise BadInput(f"names a shard outside the folder: {name!r}")
    return shards


def _shards_by_their_names(folder: Path) -> list[str]:
    """Without an index, model-00001-of-00002.safetensors still shows that there is a second."""
    names = []
    for path in folder.glob("*.safetensors"):
        names.append(path.name)
        if part := NUMBERED.fullmatch(path.name):
            digits = len(part["number"])
            for number in range(1, int(part["count"]) + 1):
                names.append(f"{part['stem']}{number:0{digits}}{part['end']}")
    return names


def _dangling_links(folder: Path) -> list[FileProblem]:
    return [
        FileProblem(path.name, f"is a dangling link to {path.readlink()}", missing=True)
        for path in sorted(folder.iterdir())
        if path.is_symlink() and not path.exists()
    ]


def _config_problems(folder: Path) -> list[FileProblem]:
    path = folder / "config.json"
    if not path.exists():
        return [FileProblem(path.name, "is missing", missing=True)]
    try:
        files.read_json(path)
    except BadInput as error:
        return [FileProblem(path.name, str(error))]
    return []


def _shard_problems(folder: Path) -> list[FileProblem]:
    try:
        shards = expected_shards(folder)
    except BadInput as error:
        return [FileProblem(INDEX, str(error))]
    if not shards:
        return [FileProblem("*.safetensors", "there are no safetensors weights", missing=True)]
    problems = []
    if not (folder / INDEX).exists() and any("-of-" in name for name in shards):
        problems.append(FileProblem(INDEX, "is missing", missing=True))
    for name, tensors in sorted(shards.items()):
        if not (folder / name).is_file():
            problems.append(FileProblem(name, "is missing", missing=True))
        elif message := _damage(folder / name, tensors):
            problems.append(FileProblem(name, message))
    return problems


def _damage(shard: Path, expected_tensors: set[str]) -> str | None:
    """What is wrong with a shard. It has 8 bytes of length, a JSON header, and then the tensors."""
    size = shard.stat().st_size
    try:
        with shard.open("rb") as file:
            head = file.read(8)
            if head == b"version ":
                return "is a Git LFS pointer, not the weights"
            header_bytes = int.from_bytes(head, "little")
            if header_bytes > MAX_HEADER_BYTES:
                return "is not a safetensors file"
            if size < 8 + header_bytes:
                return f"is cut short inside its header, at {size:,} bytes"
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        data_bytes = 0
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = tensor["data_offsets"]
            if start != data_bytes or (stop - start) * 8 != _bits(tensor):
                return f"has a header whose offsets do not fit the tensor {name}"
            data_bytes = stop
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return "has a damaged header"
    promised = 8 + header_bytes + data_bytes
    if size != promised:
        state = "is cut short" if size < promised else "is too long"
        return f"{state}: {size:,} bytes, where its header promises {promised:,}"
    if not header:
        return "holds no tensor"
    if absent := sorted(expected_tensors - header.keys()):
        return f"lacks {len(absent)} tensors that the index puts in it, such as {absent[0]}"
    return None


def _bits(tensor: Json) -> int:
    """A tensor's size. The format's types give their width, as BF16 does. BOOL takes a byte."""
    width = re.match(r"[A-Z]+(\d+)", tensor["dtype"])
    return int(math.prod(tensor["shape"]) * (int(width[1]) if width else 8))
