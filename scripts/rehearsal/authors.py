"""Says which patch changed each line of an overlay's file. Several patches may share a file."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable

from dsv4lab.patches import Source, Unrecognised
from dsv4lab.patches.survey import Survey

Edit = Callable[[Source], None]
Owners = list[set[str]]  # for each line of a text, the patches that changed it


def _carried(owners: Owners, old: str, new: str, authors: set[str]) -> Owners:
    """The owners after one change. A removal belongs to the line that follows it."""
    new_lines = new.splitlines()
    result: Owners = [set() for _ in new_lines]
    matcher = difflib.SequenceMatcher(None, old.splitlines(), new_lines)
    for action, old_start, _, start, end in matcher.get_opcodes():
        if action == "delete":
            end = min(start + 1, len(new_lines))
        for index in range(start, end):
            if action == "equal":
                result[index] |= owners[old_start + index - start]
            else:
                result[index] |= authors
    return result


class Authors:
    """Applies a pack and the edits again, one at a time, and keeps what each one changed."""

    def __init__(self, survey: Survey, edits: dict[str, Edit]) -> None:
        self.survey = survey
        self.stock = Source(survey.install.roots)
        self.patched = Source(survey.install.roots)
        self.owners: dict[str, Owners] = {}
        self.editors: dict[str, set[str]] = defaultdict(set)
        self._apply("pack", self._add_the_pack)
        for id, edit in edits.items():
            self._apply(id, edit)

    def _add_the_pack(self, source: Source) -> None:
        for path, content in self.survey.pack.files.items():
            if path.endswith(".py"):
                source.edited[path] = content.decode("utf-8-sig", "replace")

    def _apply(self, id: str, edit: Edit) -> None:
        before = dict(self.patched.edited)
        try:
            edit(self.patched)
        except Unrecognised:
            self.patched.edited = before
        for path, text in self.patched.edited.items():
            if text != before.get(path):
                self.owners[path] = self._after(path, before, text, {id})
                self.editors[path].add(id)

    def _after(self, path: str, edited: dict[str, str], new: str, authors: set[str]) -> Owners:
        if path in edited:
            return _carried(self.owners[path], edited[path], new, authors)
        old = self.stock.text(path) if self.stock.exists(path) else ""
        return _carried([set() for _ in old.splitlines()], old, new, authors)

    def of(self, path: str, text: str) -> Owners:
        """The owners of a file as an overlay has it.

        What no edit explains is the work of the fast kernels or of the user's files.
        """
        others = set(self.survey.changed_by.get(path, ())) - self.editors[path]
        return self._after(path, self.patched.edited, text, others)
