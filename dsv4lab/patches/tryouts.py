"""A tryout: how each fast kernel did on one GPU and its software. It says which of them are on.

Users know it as a "trial". It is stored in outputs/kernels/, in a file that is named after it.
"""

from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json

Tile = dict[str, int]  # a kernel's block sizes and launch options
TilesBySize = dict[int, Tile | None]  # by the number of tokens. None: vLLM's own code runs
Outcome = Literal["on", "slower", "wrong", "crashed", "unlike", "failed"]
OFF_AT_EVERY_SIZE = ("wrong", "crashed", "unlike")


class Row(pydantic.BaseModel):
    """What became of one kernel at one size. docs/kernels.md explains each status."""

    kernel: str
    tokens: pydantic.PositiveInt
    status: Outcome
    current_ms: float | None = None  # the time of the code that it would replace
    ms: float | None = None
    error: float | None = None  # also None for NaN, or for whole numbers that differ
    tile: Tile | None = None
    reason: str | None = None


class Tryout(pydantic.BaseModel):
    """The kernels' results on one stack."""

    stack: Json  # the GPU, the software and the code that it holds for
    created: str
    rows: list[Row]
    canary: bool | None = None  # whether it passed with the kernels on. None: it has no verdict
    canary_said: list[Json] = []  # why it failed, or else what it did not cover

    @property
    def name(self) -> str:
        return f"{_prefix(self.stack)}-{files.digest(self.created)[:6]}"

    def kernels(self) -> list[str]:
        """The kernels that it has a row for."""
        return list(dict.fromkeys(row.kernel for row in self.rows))

    def has_tried(self, kernel: str, tokens: int) -> bool:
        return any((row.kernel, row.tokens) == (kernel, tokens) for row in self.rows)

    def tiles(self) -> dict[str, TilesBySize]:
        """The kernels that won at some size, each with its tile there, and None where it lost."""
        winners = {}
        for kernel in self.kernels():
            rows = [row for row in self.rows if row.kernel == kernel]
            statuses = {row.status for row in rows}
            if "on" in statuses and statuses.isdisjoint(OFF_AT_EVERY_SIZE):
                winners[kernel] = {r.tokens: r.tile if r.status == "on" else None for r in rows}
        return winners

    def save(self) -> None:
        files.write_json(path_of(self.name), self.model_dump(mode="json"))


class Kernels(NamedTuple):
    """The fast kernels that a profile asks for, as a source of its overlay."""

    name: str  # patches.kernels
    tryout: Tryout | None  # None if none has that name
    machine: Json | None  # the GPU and the software that they would run on, if that is known


def _prefix(stack: Json) -> str:
    return files.digest(stack)[:6]


def folder() -> Path:
    return workspace.outputs() / "kernels"


def path_of(name: str) -> Path:
    return folder() / f"{name}.json"


def read(name: str) -> Tryout | None:
    path = path_of(name)
    if not path.is_file():
        return None
    return files.read_as(Tryout.model_validate, path, "is not a trial of the kernels, so delete it")


def latest(stack: Json) -> Tryout | None:
    """The newest tryout on this stack."""
    stored = [read(path.stem) for path in folder().glob(f"{_prefix(stack)}-*.json")]
    return max(filter(None, stored), key=lambda tryout: tryout.created, default=None)
