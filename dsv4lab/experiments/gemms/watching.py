"""Follows one call of AITER's tuner, by its table and by the lines that it prints."""

import re
from collections.abc import Callable
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.experiments.gemms.clock import Clock
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row

Keep = Callable[[GemmShape, Row | None], object]
SHAPE_ENDED = re.compile(r"processed \d+ batches of|tune result is none")
BUILD_STEP = re.compile(r"start build \[|finish build \[|waiting for baton release|import \[")
UNFINISHED_BUILD = ("start build [", "waiting for baton release")
FINISHED = "Tuning Finished"


class TunerCall:
    """The tuner takes its shapes in order, and writes no row for a shape that has no kernel."""

    def __init__(self, shapes: list[GemmShape], table: Path, clock: Clock, keep: Keep) -> None:
        self.shapes = shapes
        self.clock = clock
        self.num_kept = 0  # the shapes that `keep` has got
        self.num_ended = 0  # the shapes that the tuner is through with
        self.is_building = False
        self.is_finished = False
        self._num_reported = 0  # the shapes whose end it has printed
        self._table = table
        self._keep = keep

    def read_line(self, line: str) -> None:
        self._num_reported += len(SHAPE_ENDED.findall(line))
        if steps := BUILD_STEP.findall(line):
            self.is_building = steps[-1] in UNFINISHED_BUILD
        if FINISHED in line:
            self.is_finished = True

    def catch_up(self) -> None:
        """Hand over each shape up to the last one that has a row, and tell the clock."""
        rows = self._rows()
        while any(shape[1:] in rows for shape in self.shapes[self.num_kept :]):
            shape = self.shapes[self.num_kept]
            self._keep(shape, rows.get(shape[1:]))
            self.num_kept += 1
        num_ended = max(self.num_kept, self._num_reported)
        if num_ended > self.num_ended:
            self.num_ended = num_ended
            self.clock.next_shape()

    def should_stop(self) -> bool:
        """Catch up, and say whether a time limit is reached."""
        self.catch_up()
        return self.clock.out_of_time or self.clock.shape_timed_out

    def keep_without_rows(self, num_shapes: int) -> None:
        """Hand over the rest of the first `num_shapes`, as having no kernel."""
        for shape in self.shapes[self.num_kept : num_shapes]:
            self._keep(shape, None)
            self.num_kept += 1

    def _rows(self) -> dict[tuple[int, ...], Row]:
        """The whole rows of the table, by M, N and K. The tuner may be writing the last one."""
        if not self._table.exists():
            return {}
        whole_lines = files.as_text(self._table.read_bytes()).rpartition("\n")[0]
        rows = tables.parse(whole_lines, str(self._table))
        return {tables.shape_of(row): row for row in rows if tables.is_whole(row)}
