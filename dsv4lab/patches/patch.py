"""What an entry of the catalogue is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from dsv4lab.files import Json
from dsv4lab.patches.source import Source

Status = Literal["needed", "fixed_upstream", "use_flag", "not_applicable", "optional", "review"]


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str


# What a check says of source that this patch has already been applied to.
PATCHED = Finding("fixed_upstream", "This source already carries the workbench's fix.")


@dataclass(frozen=True)
class Context:
    """`flags` are the engine's, as a profile holds them. None asks about any way of launching."""

    source: Source
    version: Version
    gpu: str | None  # an AMD architecture such as gfx942
    flags: Json | None = None

    def launched_with(self, test: Callable[[Json], object]) -> bool:
        return self.flags is None or bool(test(self.flags))


@dataclass(frozen=True)
class Patch:
    """`check` only reads. It and `edit` raise Unrecognised rather than guess."""

    id: str
    symptom: str
    applies: str  # versions, architectures and flags, in words
    risk: str
    evidence: str
    files: tuple[str, ...]  # where the defect lives, in any version; a pack may replace these
    check: Callable[[Context], Finding]
    edit: Callable[[Context], None] | None = None  # None: only an overlay pack can supply it
    upgrade: str | None = None  # the release to move to, where that is the better cure
    slows: str | None = None  # the kernel that it replaces with slower code
    rocm_only: bool = True
