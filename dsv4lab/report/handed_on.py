"""A few files for someone who has no workbench. They are scanned for secrets before they appear."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab import display
from dsv4lab.base import files, folders, overlay, publishing
from dsv4lab.errors import BadInput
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
def drafting(out: Path, what: str) -> Iterator[Path]:
    """Yields a folder to fill. Its files then go to `out`, unless one holds a credential.

    `out` must be empty, or else hold such files from an earlier time, which nobody has edited.
    """
    receipt = out / f".dsv4lab-{what.replace(' ', '-')}.json"
    folders.require_ours(out, receipt.name, f"an earlier {what}")
    earlier = files.read_json(receipt) if receipt.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        yield draft
        publishing.require_clean(draft, f"The {what}", Choice.stored().allow)
        new = _checksums(draft, overlay.listing(draft))
        in_the_way = _checksums(out, overlay.listing(out).keys() & {*earlier, *new})
        for name, checksum in in_the_way.items():
            if checksum != earlier.get(name):
                raise BadInput(f"{out / name} has your own changes. Choose another folder.")
        for name in in_the_way:
            (out / name).unlink()
        files.write_json(receipt, new)
        for name in new:
            files.write(out / name, (draft / name).read_bytes())
            shutil.copymode(draft / name, out / name)


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
