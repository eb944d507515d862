"""A sweep's tables, with all its arms in each."""

from __future__ import annotations

from collections.abc import Callable

from dsv4lab.files import Json
from dsv4lab.studies import advice, indexer, recall
from dsv4lab.studies.series import Series


def _joined(results: list[Series], rows_of: Callable[[Series], list[Json]]) -> list[Json]:
    return [({"arm": s.name} if s.name else {}) | row for s in results for row in rows_of(s)]


def trials(results: list[Series]) -> list[Json]:
    def in_order(series: Series) -> list[Json]:
        ordered = sorted(series.trials, key=lambda trial: series.values.index(trial["value"]))
        return recall.listing(ordered, "value")

    return _joined(results, in_order)


def coverage(results: list[Series]) -> list[Json]:
    return _joined(results, indexer.table)


def timings(results: list[Series]) -> list[Json]:
    return _joined(results, advice.timing_table)


def recommendations(results: list[Series]) -> list[Json]:
    return _joined(results, advice.recommend)
