"""What one opened lab has asked, which is what its frame and its conclusion speak of."""

import threading
from collections import defaultdict
from typing import Any


class Ledger:
    """The requests of one notebook. A cell that is run again takes back what it asked before."""

    def __init__(self) -> None:
        self._cell: object = None
        self._records: dict[object, dict[str, Any]] = defaultdict(dict)  # by cell, then by id
        self._samples: dict[str, dict[int, object]] = defaultdict(dict)  # the cell of each number
        self._taken_back: dict[str, Any] = {}  # from the cell that is running
        self._lowest_free: dict[str, int] = {}
        self._lock = threading.Lock()

    def begin_cell(self, cell: object) -> None:
        with self._lock:
            self._cell = cell
            self._taken_back = self._records.pop(cell, {})
            self._lowest_free.clear()
            for request, cells in self._samples.items():
                self._samples[request] = {n: other for n, other in cells.items() if other != cell}

    def break_off_cell(self) -> None:
        """A cell that ended in an error has not replaced what it asked before."""
        with self._lock:
            self._records[self._cell] = self._taken_back | self._records[self._cell]

    def add(self, record: Any) -> None:
        with self._lock:
            self._records[self._cell][record["id"]] = record

    def records(self) -> dict[str, Any]:
        """The last attempt at each request, by its id."""
        with self._lock:
            every = [record for cell in self._records.values() for record in cell.values()]
        every.sort(key=lambda record: record.get("time", 0))
        return {record["id"]: record for record in every}

    def next_sample(self, request: str) -> int:
        """Number the samples of one request from 0, so that the next run finds each again."""
        with self._lock:
            number = self._lowest_free.get(request, 0)
            while number in self._samples[request]:
                number += 1
            self._samples[request][number] = self._cell
            self._lowest_free[request] = number + 1
            return number
