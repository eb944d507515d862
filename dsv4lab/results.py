"""A stage's state, conclusion, tables and figures, kept in its run's folder for the report.

Stored results are replaced only by a new conclusion. Until then, new exhibits wait in a draft.
"""

import contextlib
import csv
import io
import json
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsv4lab import display, files, migrations, privacy
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, clip
from dsv4lab.errors import BadInput, LabError, Stopped
from dsv4lab.files import Json
from dsv4lab.frames import Rows, columns, to_frame, to_json, to_rows
from dsv4lab.runs import Run

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
FILES = {"figure": ["svg", "png"], "text": ["txt"]}  # by the kind of exhibit


def stored_rows(data: Rows) -> list[Json]:
    """A table as it is stored. A sentence keeps its template, so that it can be translated."""
    return [
        {str(k): v.to_json() if isinstance(v, Sentence) else to_json(v) for k, v in row.items()}
        for row in to_rows(data)
    ]


def as_csv(rows: list[Json], **origin: str) -> str:
    """The rows as CSV. Text that starts like a formula gets a quote, or a spreadsheet runs it.

    `origin` adds last columns that say where the rows are from.
    """

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value

    taken = columns(rows)
    origin = {f"from_{name}" if name in taken else name: text for name, text in origin.items()}
    rows = [row | origin for row in rows]
    names, text = [*taken, *origin], io.StringIO()
    cells = [names, *([display.plain(row.get(name)) for name in names] for row in rows)]
    csv.writer(text).writerows(map(inert, row) for row in cells)
    return "\ufeff" + text.getvalue()  # the mark makes Excel read UTF-8


@dataclass
class Results:
    run: Run
    stage: str
    optional: bool = False  # the run is whole without it, so it is listed only once it has ended
    shown: bool = False  # whether each exhibit is also displayed
    parameters: Json = field(default_factory=dict)
    reused: int = 0  # stored answers that were used again
    conclusions: int = 0
    _began: float = field(default_factory=time.monotonic)
    _draft: dict[str, tuple[Json, Json]] = field(default_factory=dict)  # entry and files, by name

    @property
    def folder(self) -> Path:
        return self.run.path / "stages" / self.stage

    def read(self) -> Json:
        """The stored `conclusion`, or None, and the list of `exhibits`.

        `damaged` names a file that is lost or empty. Running the stage again mends it.
        """
        path, blank = self.folder / "index.json", Json(conclusion=None, exhibits=[])
        try:
            index = files.read_json(path) if path.exists() else blank
            if index["conclusion"] and "facts" not in index["conclusion"]:
                index["conclusion"] = migrations.conclusion(self.folder, index)
            if index["conclusion"] and "verdict" not in index["conclusion"]:
                index["conclusion"] = migrations.with_verdict(index["conclusion"])
            lost = [name for entry in index["exhibits"] for name in self._lost(entry)]
        except (BadInput, KeyError, TypeError):
            return blank | {"damaged": path.name}
        return index | ({"damaged": lost[0]} if lost else {})

    def _lost(self, entry: Json) -> list[str]:
        """The names of an exhibit's files that are missing or empty."""
        paths = [self.path(entry, suffix) for suffix in FILES.get(entry["kind"], ["json"])]
        paths += self.folder.glob(f"{Path(entry['file']).name}.zh.*")
        return [path.name for path in paths if not (path.is_file() and path.stat().st_size)]

    def fact(self, name: str) -> Any:
        """One of the stored conclusion's facts, or None."""
        return (self.read()["conclusion"] or {"facts": {}})["facts"].get(name)

    def path(self, entry: Json, suffix: str) -> Path:
        """An exhibit's file. It lies in this folder, whatever a run from elsewhere says."""
        return self.folder / f"{Path(entry['file']).name}.{suffix}"

    def intact(self, entries: list[Json]) -> list[Json]:
        """These exhibits with their content, less those that are damaged."""
        found = []
        for entry in entries:
            with contextlib.suppress(OSError, ValueError, KeyError):
                if not self._lost(entry):
                    found.append(self.content(entry))
        return found

    def content(self, entry: Json) -> Json:
        """An exhibit with its `rows` or its `text`."""
        if entry["kind"] == "text":
            return entry | {"text": self.path(entry, "txt").read_text(encoding="utf-8")}
        if entry["kind"] == "figure":
            return entry
        return entry | {"rows": json.loads(self.path(entry, "json").read_bytes())["rows"]}

    def begin(self) -> None:
        """Count the stage as interrupted until it ends, since a kill would leave it so."""
        self._set("interrupted")

    def touch(self) -> None:
        """Begin the stage at its first result, unless it has been run before."""
        state = self.run.read()["stages"].get(self.stage)
        if not self.optional and (not state or state["status"] == "skipped"):
            self.begin()

    def fail(self, error: BaseException) -> None:
        """End the stage with an error. Its stored results stay."""
        cause = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
        status = "interrupted" if isinstance(error, KeyboardInterrupt | Stopped) else "failed"
        self._set(status, reason=clip(cause, 4000), bad_input=isinstance(error, BadInput))

    def conclude(self, conclusion: Conclusion) -> Json:
        """End the stage, and put the draft in the place of the stored results."""
        stored: Json = privacy.mask(conclusion.to_json(), said=["diff"])
        new, old = self.run.path / ".new", self.run.path / ".old"
        with self.run.locked():
            for folder in (new, old):
                shutil.rmtree(folder, ignore_errors=True)
            self._write(new, {"conclusion": stored, "exhibits": []}, *self._draft.values())
            self.folder.mkdir(parents=True, exist_ok=True)
            self.folder.rename(old)
            new.rename(self.folder)
            shutil.rmtree(old)
        self.conclusions += 1
        said = " ".join(line["text"] for line in stored["lines"])
        reason = None if stored["passed"] else said
        self._set(conclusion.verdict, reason=reason, stale=False, parameters=self.parameters)
        return stored

    def add_rows(self, kind: str, name: str, title: str, data: Rows, **more: Any) -> None:
        rows = privacy.mask(stored_rows(data))
        contents = {"json": json.dumps({"rows": rows}), "csv": as_csv(rows, run=self.run.name)}
        self.add(kind, name, title, contents if rows else {}, **more)
        if self.shown:
            masked = rows if isinstance(data, list) else to_frame(rows)
            display.table(name, title, masked, more.get("folded", True))

    def add(self, kind: str, name: str, title: str, contents: Json, **more: Any) -> None:
        """Add an exhibit's files, by suffix. A name that is used again keeps its place."""
        stem = re.sub(r"[^\w-]+", "-", f"{kind}-{name[-120:]}").strip("-")
        if not contents:
            self._draft.pop(stem, None)
            return
        title_json = privacy.mask(as_sentence(title).to_json())
        is_new = stem not in self._draft
        self._draft[stem] = {"kind": kind, "file": stem, "title": title_json, **more}, contents
        self.touch()
        with self.run.locked():
            index = self.read()
            if not index["conclusion"] or (self.conclusions and is_new):  # it replaces nothing
                self._write(self.folder, index, self._draft[stem])

    def _write(self, folder: Path, index: Json, *exhibits: tuple[Json, Json]) -> None:
        entries = {entry["file"]: entry for entry in index["exhibits"]}
        for entry, contents in exhibits:
            entries[entry["file"]] = entry
            for suffix, content in contents.items():
                files.write(folder / f"{entry['file']}.{suffix}", content)
        written = {"conclusion": index["conclusion"], "exhibits": list(entries.values())}
        files.write_json(folder / "index.json", written)

    def _set(self, status: Any, **facts: Any) -> None:
        seconds, stale = round(time.monotonic() - self._began, 1), bool(self.read()["conclusion"])
        state: Json = {"seconds": seconds, "reason": None, "bad_input": False, "stale": stale}
        self.run.update_stage(self.stage, status=status, **state | facts)
