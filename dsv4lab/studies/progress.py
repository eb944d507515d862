"""A running estimate of the time that a sweep has left."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from statistics import fmean

from dsv4lab.conclusion import seconds_label
from dsv4lab.files import Json
from dsv4lab.runs import Records

REPORT_EVERY_S = 30


class Progress:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.restarts = 0
        self.requests: Counter[int] = Counter()
        self.seconds: dict[int, list[float]] = defaultdict(list)
        self.shown = time.monotonic()

    def expect(self, restarts: int, requests: Counter[int]) -> None:
        self.restarts, self.requests = restarts, requests

    def observe(self, record: Json, reused: bool) -> None:
        length = record["target_tokens"]
        self.seconds[length].append(record["seconds"])
        self.requests[length] = max(self.requests[length] - 1, 0)
        if not reused and time.monotonic() - self.shown > REPORT_EVERY_S:
            self.show(f"  {record['kind']} at {length:,} tokens: {record['outcome']}")

    def left_s(self) -> float | None:
        """A length not yet seen is scaled from the nearest one that has been."""
        if not self.seconds:
            return None
        starts = [launch["seconds"] for launch in self.records.of("launch")]
        left = self.restarts * fmean(starts or [0])
        for length, count in self.requests.items():
            seen = min(self.seconds, key=lambda known: abs(known - length))
            left += count * fmean(self.seconds[seen]) * length / seen
        return left

    def show(self, line: str) -> None:
        left_s = self.left_s()
        print(f"{line} (about {seconds_label(left_s)} left)" if left_s else line)
        self.shown = time.monotonic()
