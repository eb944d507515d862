"""Whether a model's folder is whole. Only the index and the shards' headers are read."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.server.weights.canary import INDEX
from dsv4lab.verdicts import Check

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    missing: bool = False  # the file is absent, rather than damaged

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def as_check(problems: list[Problem]) -> Check:
    return Check.fact(say("the model's files"), not problems)


def verify(folder: Path) -> list[Problem]:
    """What is missing or damaged in a model's folder, one problem a file."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.")
    problems = [
        Problem(path.name, f"is a dangling link to {path.readlink()}", missing=True)
        for path in sorted(folder.iterdir())
        if path.is_symlink() and not path.exists()
    ]
    try:
        files.read_json(folder / "config.json")
    except BadInput as error:
        missing = not (folder / "config.json").exists()
        problems.append(Problem("config.json", "is missing" if missing else str(error), missing))
    try:
        shards = expected_shards(folder)
    except BadInput as error:
        return [*problems, Problem(INDEX, str(error))]
    if not shards:
        problems.append(Problem("*.safetensors", "there are no safetensors weights", missing=True))
    elif not (folder / INDEX).exists() and any("-of-" in name for name in shards):
        problems.append(Problem(INDEX, "is missing", missing=True))
    for name, tensors in sorted(shards.items()):
        if not (folder / name).is_file():
            problems.append(Problem(name, "is missing", missing=True))
        elif message := _shard_problem(folder / name, tensors):
            problems.append(Problem(name, message))
    first_of_each: dict[str, Problem] = {}
    for problem in problems:
        first_of_each.setdefault(problem.file, problem)
    return list(first_of_each.values())


def expected_shards(folder: Path) -> dict[str, set[str]]:
    """Each shard that should be there, with the tensors that the index puts in it."""
    shards: dict[str, set[str]] = defaultdict(set)
    if not (folder / INDEX).exists():
        for path in folder.glob("*.safetensors"):
            shards[path.name] = set()
            if part := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)", path.name):
                for number in range(1, int(part[4]) + 1):
                    shards[f"{part[1]}{number:0{len(part[2])}}{part[3]}"] = set()
        return shards
    weight_map = files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BadInput("has no weight_map")
    for tensor, name in weight_map.items():
        shards[str(name)].add(tensor)
    for name in shards:
        if name.startswith("/") or ".." in name.split("/"):
            raise BadInput(f"names a shard outside the folder: {name!r}")
    return shards


def _shard_problem(path: Path, expected: set[str]) -> str | None:
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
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
        end = 0
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = tensor["data_offsets"]
            bits = re.match(r"[A-Z]+(\d+)", tensor["dtype"])
            needed_bits = math.prod(tensor["shape"]) * (int(bits[1]) if bits else 8)
            if start != end or (stop - start) * 8 != needed_bits:
                return f"has a header whose offsets do not fit the tensor {name}"
            end = stop
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return "has a damaged header"
    promised = 8 + header_bytes + end
    if size != promised:
        state = "is cut short" if size < promised else "is too long"
        return f"{state}: {size:,} bytes, where its header promises {promised:,}"
    if not header:
        return "holds no tensor"
    if absent := sorted(expected - header.keys()):
        return f"lacks {len(absent)} tensors that the index puts in it, such as {absent[0]}"
    return None
