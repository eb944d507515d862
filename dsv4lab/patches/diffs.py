"""Reads a unified diff, and applies it to text in memory. A hunk must match exactly, anywhere."""

import heapq
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from dsv4lab.errors import BadInput

NO_FILE = "/dev/null"


class Mismatch(Exception):
    """A hunk does not apply. The message names it."""


def parse(text: str, name: str) -> Sequence[PatchedFile]:
    try:
        # An editor may strip blank lines from the end, and they are a hunk's context.
        changed = PatchSet(text + "\n" * 3)
    except UnidiffParseError as error:
        raise BadInput(f"{name} is not a whole diff: {str(error).strip()[:200]}.") from None
    except ValueError:  # Python reads no number of thousands of digits
        raise BadInput(f"{name} is not a whole diff: a hunk's line count is too large.") from None
    if not changed:
        raise BadInput(f"{name} holds no unified diff. Make it with `git diff` or `diff -u`.")
    return changed


def sides(changed: PatchedFile) -> list[str]:
    """A file's names after the change and before it."""
    return [side for side in (changed.target_file, changed.source_file) if side != NO_FILE]


def moves(changed: PatchedFile) -> bool:
    return bool(re.search(r"(?m)^(rename|copy) from ", str(changed.patch_info)))


def place_in_tree(changed: PatchedFile) -> str | None:
    """A file's path in the repository that the diff is from. None if it compares two paths."""
    names = [re.sub(r"^[abciow]/", "", side) for side in sides(changed)]
    from_git = "diff --git" in str(changed.patch_info) or sides(changed)[0][:2] in ("a/", "b/")
    return names[0] if from_git and (names[0] == names[-1] or moves(changed)) else None


def written(path: str, changed: PatchedFile) -> str:
    """One file's diff with nothing but its hunks: no author, time or folder."""
    is_new = changed.source_file == NO_FILE
    lines = [f"diff --git a/{path} b/{path}"]
    if is_new:
        lines.append("new file mode 100644")
    if hunks := [str(hunk).rstrip("\n") for hunk in changed]:
        old_name = NO_FILE if is_new else f"a/{path}"
        lines += [f"--- {old_name}", f"+++ b/{path}", *hunks]
    return "".join(f"{line}\n" for line in lines)


class _File:
    """A file's lines, with an index of where each stands. Trailing spaces do not count."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = [line.rstrip() for line in lines]
        self.places: dict[str, list[int]] = defaultdict(list)
        for place, line in enumerate(self.lines):
            self.places[line].append(place)

    def find(self, wanted: list[str], start: int = 0, near: int = 0) -> int | None:
        """Where these lines stand, from `start` on and as close as can be to `near`."""
        near = min(max(near, start), len(self.lines))
        if not wanted:
            return near
        # Only the places of the rarest line are tried, outwards from where it is expected.
        offset = min(range(len(wanted)), key=lambda n: len(self.places[wanted[n]]))
        places = self.places[wanted[offset]]
        first = bisect_left(places, start + offset)
        middle = bisect_left(places, near + offset)
        earlier = (places[n] - offset for n in reversed(range(first, middle)))
        later = (places[n] - offset for n in range(middle, len(places)))
        for place in heapq.merge(earlier, later, key=lambda place: abs(place - near)):
            if self.lines[place : place + len(wanted)] == wanted:
                return place
        return None

    def why_not(self, old: list[str], new: list[str]) -> str:
        if len(new) > 2 and self.find(new) is not None:
            return "the file already has that change"
        absent = next((line for line in old if not self.places[line]), None)
        if absent is None:
            return "its lines are no longer together"
        return f"the file has no line `{absent.strip()[:100]}`"


def _lines(hunk: Hunk) -> tuple[list[str], list[str]]:
    old = [line.value.rstrip() for line in hunk.source_lines()]
    new = [line.value.rstrip() for line in hunk.target_lines()]
    return old, new


def apply(changed: PatchedFile, text: str) -> str:
    """The text after one file's hunks. Raises Mismatch if one of them does not apply."""
    lines = text.removesuffix("\n").split("\n") if text else []
    file = _File(lines)
    result: list[str] = []
    done = 0  # the number of the file's lines that have been copied or removed
    shift = 0  # how far the last hunk was from where its header says
    for number, hunk in enumerate(changed, 1):
        old, new = _lines(hunk)
        # A header counts from 1. For a hunk that only adds lines, it names the line before them.
        stated = hunk.source_start - 1 if hunk.source_length else hunk.source_start
        place = file.find(old, done, stated + shift)
        if place is None:
            header = str(hunk).partition("\n")[0][:200]
            raise Mismatch(f"hunk {number} ({header}) does not apply: {file.why_not(old, new)}")
        result += lines[done:place]
        done = place
        shift = place - stated
        for line in hunk:
            if line.is_added:
                result.append(line.value.rstrip("\n"))
            elif line.is_context:  # it stays as the file has it
                result.append(lines[done])
                done += 1
            elif line.is_removed:
                done += 1
    return "".join(f"{line}\n" for line in [*result, *lines[done:]])
