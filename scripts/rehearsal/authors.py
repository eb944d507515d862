"""Says which patch changed each line of an overlay's file. Several patches may share a file."""

from __future__ import annotations

import difflib
from collections import defaultdict

from dsv4lab.patches import Source, Unrecognised, catalogue
from dsv4lab.patches.status import Survey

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
    """Applies the patches `ids` again, one at a time, and keeps what each one changed."""

    def __init__(self, survey: Survey, ids: set[str]) -> None:
        self.survey = survey
        self.stock = Source(survey.install.roots)
        self.patched = Source(survey.install.roots)
        self.owners: dict[str, Owners] = {}
        self.editors: dict[str, set[str]] = defaultdict(set)
        for id, patch in catalogue.patches().items():
            if id not in ids or not patch.edit:
                continue
            before = dict(self.patched.edited)
            try:
                patch.edit(self.patched)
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

        What no edit explains is the work of a pack, of the fast kernels or of the user's files.
        """
        others = set(self.survey.changed_by.get(path, ())) - self.editors[path]
        return self._after(path, self.patched.edited, text, others)
