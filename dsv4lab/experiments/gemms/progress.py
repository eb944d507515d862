"""Reads how far one call of AITER's tuner has come, from its table and its log."""

import re
from collections.abc import Callable
from pathlib import Path

from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row, Shape

Keep = Callable[[Shape, Row | None], object]
SHAPE_ENDED = re.compile(r"processed \d+ batches of|tune result is none")
BUILD_STEP = re.compile(r"start build \[|finish build \[|waiting for baton release|import \[")
UNFINISHED_BUILD = ("start build [", "waiting for baton release")
FINISHED = "Tuning Finished"


class Progress:
    """The tuner takes its shapes in order, and writes no row for a shape that has no kernel."""

    def __init__(self, shapes: list[Shape], table: Path, log: Path, keep: Keep) -> None:
        self.shapes = shapes
        self.num_kept = 0
        self._table = table
        self._log = log
        self._log_start = log.stat().st_size  # earlier calls wrote what lies before
        self._keep = keep

    def _output(self) -> str:
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def keep_rows(self) -> None:
        """Hand over each shape up to the last one that has a row."""
        text = self._table.read_text(encoding="utf-8") if self._table.exists() else ""
        whole_lines = text.rpartition("\n")[0]
        whole_rows = filter(tables.is_whole, tables.parse(whole_lines, str(self._table)))
        rows = {tables.shape_of(row): row for row in whole_rows}
        while any(shape[1:] in rows for shape in self.shapes[self.num_kept :]):
            shape = self.shapes[self.num_kept]
            self._keep(shape, rows.get(shape[1:]))
            self.num_kept += 1

    def keep_without_rows(self, num_shapes: int) -> None:
        """Hand over the rest of the first `num_shapes`, as having no kernel."""
        for shape in self.shapes[self.num_kept : num_shapes]:
            self._keep(shape, None)
            self.num_kept += 1

    def num_ended(self) -> int:
        """How many shapes the tuner is through with."""
        return max(self.num_kept, len(SHAPE_ENDED.findall(self._output())))

    def is_building(self) -> bool:
        steps = BUILD_STEP.findall(self._output())
        return bool(steps) and steps[-1] in UNFINISHED_BUILD

    def is_finished(self) -> bool:
        return FINISHED in self._output()
