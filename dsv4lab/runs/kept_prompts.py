"""The prompts of requests that went wrong. A run keeps them for its report, and a bug report."""

import contextlib

from dsv4lab.base import files, privacy
from dsv4lab.errors import Failed
from dsv4lab.runs import Run

MOST_OF_A_KIND = 200  # in one run


def keep(run: Run, text: str, suffix: str) -> str | None:
    """Store a text in the run's prompts/. Returns the file's name, if there was room."""
    path = run.path / "prompts" / f"{files.digest(text)}{suffix}"
    if not path.exists() and len(list(path.parent.glob(f"*{suffix}"))) < MOST_OF_A_KIND:
        with contextlib.suppress(Failed):  # on a full disk the answer matters more
            files.write(path, privacy.mask(text))
    return path.name if path.exists() else None
