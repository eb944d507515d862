"""A stage's state, conclusion, tables and figures, kept in its run's folder for the report.

Stored results are replaced only by a new conclusion. Until then, new exhibits wait in a draft.
"""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsv4lab import display
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, clip
from dsv4lab.errors import BadInput, LabError, Stopped
from dsv4lab.frames import Rows, columns, to_frame, to_json, to_rows
from dsv4lab.runs import Run, migrations

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
ASIDE = ".old"  # a run's folder for results that are being replaced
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
    names = [*taken, *origin]
    text = io.StringIO()
    cells = [names, *([display.plain(row.get(name)) for name in names] for row in rows)]
    csv.writer(text).writerows(map(inert, row) for row in cells)
    return "\ufeff" + text.getvalue()  # the mark makes Excel read UTF-8


@dataclass
class Results:
    run: Run
    stage: str
    optional: bool = False  # the run is whole without it, so it is listed only once it has ended
    is_shipped: bool = False  # it has checks of its own, for which no sentence can stand in
    shown: bool = False  # whether each exhibit is also displayed
    parameters: Json = field(default_factory=dict)
    reused: int = 0  # stored answers that were used again
    conclusions: int = 0
    opened_at: float = field(default_factory=lambda: round(time.time(), 3))
    _began: float = field(default_factory=time.monotonic)
    _draft: dict[str, tuple[Json, Json]] = field(default_factory=dict)  # entry and files, by stem
    _stems: dict[tuple[str, str], str] = field(default_factory=dict)  # by kind and name
    _cell: object = None  # of the notebook, that is running
    _cells: dict[str, object] = field(default_factory=dict)  # that showed each exhibit, by stem
    _not_shown_again: set[str] = field(default_factory=set)  # by the cell that is running
    _concluded: tuple[int, float] = (0, 0.0)  # the time of the index, and of its conclusion

    @property
    def folder(self) -> Path:
        """Where the results are. A kill in the middle of their replacement leaves them aside."""
        usual = self.run.path / "stages" / self.stage
        aside = self.run.path / ASIDE / self.stage
        return aside if aside.is_dir() and not usual.exists() else usual

    def concluded_at(self) -> float:
        """When the stored conclusion was drawn, or 0. An older release's has only a file's time."""
        path = self.folder / "index.json"
        if not path.exists():
            return 0.0
        written_ns = path.stat().st_mtime_ns
        if self._concluded[0] != written_ns:
            conclusion = self.read()["conclusion"]
            drawn = conclusion.get("time", written_ns / 1e9) if conclusion else 0.0
            self._concluded = written_ns, drawn
        return self._concluded[1]

    def begin_cell(self, cell: object) -> None:
        self._cell = cell
        self._not_shown_again = {stem for stem, own in self._cells.items() if own == cell}

    def end_cell(self) -> None:
        """Drop the exhibits that this cell showed when it last ran, and no longer does."""
        for stem in self._not_shown_again:
            self._draft.pop(stem, None)
        self._not_shown_again = set()

    def read(self) -> Json:
        """The stored `conclusion`, or None, and the list of `exhibits`.

        `damaged` names a file that is lost or empty. Running the stage again mends it.
        """
        path = self.folder / "index.json"
        blank = Json(conclusion=None, exhibits=[])
        try:
            index = files.read_json(path) if path.exists() else blank
            if index["conclusion"]:
                index["conclusion"] = migrations.conclusion(self.folder, index)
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
        self._set(
            status, reason=clip(privacy.redact(cause), 4000), bad_input=isinstance(error, BadInput)
        )

    def conclude(self, conclusion: Conclusion) -> Json:
        """End the stage, and put the draft in the place of the stored results."""
        stored: Json = privacy.mask(conclusion.to_json())
        stored["time"] = round(time.time(), 3)
        self.end_cell()
        self.begin()
        new = self.run.path / ".new"
        usual = self.run.path / "stages" / self.stage
        aside = self.run.path / ASIDE / self.stage
        with self.run.locked():
            shutil.rmtree(new, ignore_errors=True)
            self._write(new, {"conclusion": stored, "exhibits": []}, *self._draft.values())
            for folder in (usual, aside):
                folder.parent.mkdir(exist_ok=True)
            if usual.exists():
                shutil.rmtree(aside, ignore_errors=True)
                usual.rename(aside)
            new.rename(usual)
            shutil.rmtree(aside, ignore_errors=True)
            with contextlib.suppress(OSError):  # another stage's results may wait there
                aside.parent.rmdir()
        self._concluded = 0, 0.0
        self.conclusions += 1
        reason = None if stored["passed"] else " ".join(line["text"] for line in stored["lines"])
        self._set(conclusion.verdict, reason=reason, stale=False, parameters=self.parameters)
        return stored

    def add_rows(self, kind: str, name: str, title: str, data: Rows, **more: Any) -> None:
        rows = privacy.mask(stored_rows(data))
        names = columns(rows)
        if (masked_names := privacy.mask(names)) != names:
            renamed = dict(zip(names, masked_names, strict=True))
            rows = [{renamed[name]: value for name, value in row.items()} for row in rows]
        contents = {"json": json.dumps({"rows": rows}), "csv": as_csv(rows, run=self.run.name)}
        self.add(kind, name, title, contents if rows else {}, **more)
        if self.shown:
            masked = rows if isinstance(data, list) else to_frame(rows)
            display.table(name, privacy.mask(title), masked, more.get("folded", True))

    def add_text(self, name: str, title: str, text: str, folded: bool) -> None:
        text = privacy.mask(text)
        self.add("text", name, title, {"txt": text} if text else {}, folded=folded)
        if text and self.shown:
            display.text(privacy.mask(title), text, folded)

    def add_figure(self, name: str, title: str, images: dict[str, bytes]) -> None:
        self.add("figure", name, title, images)
        if images and self.shown:
            display.figure(name, privacy.mask(title), images["png"])

    def add(self, kind: str, name: str, title: str, contents: Json, **more: Any) -> None:
        """Add an exhibit's files, by suffix. A name that is used again keeps its place."""
        stem = self._stem(kind, name)
        self._cells[stem] = self._cell
        self._not_shown_again.discard(stem)
        if not contents:
            self._draft.pop(stem, None)
            return
        title_json = privacy.mask(as_sentence(title).to_json())
        is_new = stem not in self._draft
        self._draft[stem] = {"kind": kind, "file": stem, "title": title_json, **more}, contents
        self.touch()
        with self.run.locked():
            index = self.read()
            if not index["conclusion"]:  # there is only a draft, and this one takes its place
                index["exhibits"] = [e for e in index["exhibits"] if e["file"] in self._draft]
            if not index["conclusion"] or (self.conclusions and is_new):  # it replaces nothing
                self._write(self.folder, index, self._draft[stem])

    def _stem(self, kind: str, name: str) -> str:
        """The name of an exhibit's files. Names that would give the same one get a number."""
        if (kind, name) not in self._stems:
            plain = re.sub(r"[^\w-]+", "-", f"{kind}-{name[-120:]}").strip("-")
            taken = {stem.casefold() for stem in self._stems.values()}
            stem = plain
            numbers = itertools.count(2)
            while stem.casefold() in taken:
                stem = f"{plain}-{next(numbers)}"
            self._stems[kind, name] = stem
        return self._stems[kind, name]

    def _write(self, folder: Path, index: Json, *exhibits: tuple[Json, Json]) -> None:
        entries = {entry["file"]: entry for entry in index["exhibits"]}
        for entry, contents in exhibits:
            entries[entry["file"]] = entry
            for suffix, content in contents.items():
                files.write(folder / f"{entry['file']}.{suffix}", content)
        written = {"conclusion": index["conclusion"], "exhibits": list(entries.values())}
        files.write_json(folder / "index.json", written)

    def _set(self, status: Any, **facts: Any) -> None:
        seconds = round(time.monotonic() - self._began, 1)
        stale = bool(self.read()["conclusion"])
        state: Json = {"seconds": seconds, "reason": None, "bad_input": False, "stale": stale}
        self.run.update_stage(self.stage, status=status, **state | facts)
