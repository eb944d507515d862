"""A few files for someone who has no workbench. They are scanned for secrets before they appear."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import display
from dsv4lab.base import files, folders, publishing
from dsv4lab.report.choice import Choice


@dataclass
class Written:
    """What a command wrote. In a notebook it shows its first file, and links to them all."""

    folder: Path
    names: list[str]  # the first is the one to read
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    def _ipython_display_(self) -> None:
        display.text(self.names[0], files.as_text(self.files[0].read_bytes()))
        for name in self.names:
            display.link(self.folder / name, name)


@contextlib.contextmanager
def drafting(out: Path, marker: str, what: str) -> Iterator[Path]:
    """Yields a folder to fill. Its files then go to `out`, unless one holds a credential.

    `out` must be empty, or else hold the file `marker` from an earlier time.
    """
    folders.require_ours(out, marker, f"an earlier {what}")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        yield draft
        publishing.require_clean(draft, f"The {what}", Choice.stored().allow)
        folders.copy_into(draft, out)
        for path in draft.iterdir():
            if path.is_file():
                shutil.copymode(path, out / path.name)
