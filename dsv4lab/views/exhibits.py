"""A stage's conclusion, tables and figures, kept in its run's folder for the report."""

from __future__ import annotations

import csv
import io
import json
import re
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv4lab import files, privacy
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.files import Json
from dsv4lab.runs import Run
from dsv4lab.views.scrubbing import Scrubber

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")


def columns(rows: list[Json]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def plain(value: Any) -> Any:
    """A stored cell's value. A sentence is stored with its template."""
    return value["text"] if isinstance(value, dict) and "template" in value else value


def stored_rows(rows: list[Json]) -> list[Json]:
    return [{k: v.to_json() if isinstance(v, Sentence) else v for k, v in r.items()} for r in rows]


def as_csv(rows: list[Json]) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a quote in front."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value

    names, text = columns(rows), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, names))
    writer.writerows([inert(plain(row.get(name))) for name in names] for row in rows)
    return "\ufeff" + text.getvalue()  # the mark makes Excel read UTF-8


def _worded(title: str) -> Json:
    if isinstance(title, Sentence):
        return title.to_json()
    return say(title.replace("{", "{{").replace("}", "}}")).to_json()


@dataclass(frozen=True)
class Exhibits:
    run: Run
    stage: str

    @property
    def folder(self) -> Path:
        return self.run.path / "stages" / self.stage

    def read(self) -> Json:
        path = self.folder / "index.json"
        return files.read_json(path) if path.exists() else {"conclusion": None, "exhibits": []}

    def path(self, entry: Json, suffix: str) -> Path:
        """Whatever a run from elsewhere says, the file lies in this folder."""
        return self.folder / f"{Path(entry['file']).name}.{suffix}"

    def rows_of(self, entry: Json) -> list[Json]:
        rows: list[Json] = json.loads(self.path(entry, "json").read_bytes())["rows"]
        return rows

    def rows(self, name: str) -> list[Json]:
        """The table of this name, or no rows."""
        entry = {"file": f"table-{name}"}
        return self.rows_of(entry) if self.path(entry, "json").exists() else []

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def table(self, name: str, title: str, rows: list[Json], folded: bool = False) -> list[Json]:
        return self._rows("table", name, title, rows, folded=folded)

    def trials(self, name: str, title: str, rows: list[Json], by: str) -> list[Json]:
        return self._rows("trials", name, title, rows, by=by)

    def text(self, name: str, title: str, text: str, folded: bool = False) -> str:
        text = privacy.mask(text)
        self._add("text", name, title, {"txt": text}, folded=folded)
        return text

    def figure(self, name: str, title: str, figure: Figure, source: Sentence) -> bytes:
        """The source line is drawn into the picture, so that it travels with a download."""
        from dsv4lab.views import style

        lines = textwrap.fill(Scrubber()(source), int(figure.get_figwidth() * 17))
        figure.text(0.01, -0.01, lines, fontsize=7.5, color="#555555", va="top", parse_math=False)
        pictures = {kind: style.saved(figure, kind) for kind in ("png", "svg")}
        self._add("figure", name, title, pictures)
        return pictures["png"]

    def conclude(self, conclusion: Conclusion) -> Json:
        stored: Json = privacy.mask(conclusion.to_json())
        files.write_json(self.folder / "index.json", self.read() | {"conclusion": stored})
        return stored

    def _rows(self, kind: str, name: str, title: str, rows: list[Json], **more: Any) -> list[Json]:
        rows = privacy.mask(stored_rows(rows))
        if rows:
            contents = {"json": json.dumps({"rows": rows}), "csv": as_csv(rows)}
            self._add(kind, name, title, contents, **more)
        return rows

    def _add(self, kind: str, name: str, title: str, contents: Json, **more: Any) -> None:
        """Showing a name again, as running a cell again does, replaces it in its place."""
        stem = re.sub(r"[^\w-]+", "-", f"{kind}-{name[-120:]}").strip("-")
        for suffix, content in contents.items():
            files.write(self.folder / f"{stem}.{suffix}", content)
        index = self.read()
        entry = {"kind": kind, "file": stem, "title": privacy.mask(_worded(title)), **more}
        entries = {exhibit["file"]: exhibit for exhibit in index["exhibits"]} | {stem: entry}
        files.write_json(self.folder / "index.json", index | {"exhibits": list(entries.values())})
