"""Bring what an earlier release stored up to date, in memory. Its files stay as they are.

This is the one place where the core names experiments: those that the releases had.
"""

from pathlib import Path
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json

# A run stores every setting, also those that nobody set. These pass marks were 0 by default.
FORMER_MARKS = (
    ("needle", "pass_mark"),
    ("accuracy", "pass_mark"),
    ("tool_calls", "pass_mark"),
    ("tool_calls", "bfcl_pass_mark"),
)


def drop_former_defaults(settings: Json) -> None:
    """Let a pass mark of 0, which was only a default, give way to today's."""
    for section, name in FORMER_MARKS:
        if files.section(settings, section).get(name) == 0:
            del settings[section][name]


def is_a_new_default(key: str, then: Any, now: Any) -> bool:
    """Whether a setting of such a run differs only because its default has changed."""
    return (key, then, now) == ("load.ignore_eos", True, False)


def conclusion(folder: Path, index: Json) -> Json:
    """The conclusion in the index of this stage's folder, with all that today's has."""
    stored: Json = index["conclusion"]
    if "verdict" in stored and "facts" in stored:
        return stored
    if "facts" not in stored:
        from dsv4lab.runs import first_release

        stored = first_release.with_facts(folder, index)
    # One of release df79ab5 says only whether it passed, and keeps that verdict.
    verdict = "passed" if stored["passed"] else "failed"
    return stored | {"verdict": verdict, "checks": [], "reasons": []}
