"""Visits to points: each gets its server, and a failure of that server is a result like another.

A server starts at a visit's first request that is not stored, and takes the place of the one before
it. The last one stays up until `lab.conclude` or `lab.release`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.experiments.points.point import Point
from dsv4lab.lab import Lab, Observer
from dsv4lab.runs.records import Failure
from dsv4lab.server.failures import ServerFailed

T = TypeVar("T")


@dataclass(frozen=True)
class Visit(Generic[T]):
    """What to do at a point. `work` yields its results, so those before a failure are kept."""

    point: Point
    work: Callable[[Lab], Iterable[T]]
    labels: Json = field(default_factory=dict)  # they go into its records, and into their ids
    fresh: bool = False  # restart the server even if one that matches is up


@dataclass
class Outcome(Generic[T]):
    """What a visit gave. A failure is already among the run's records."""

    results: list[T]
    failure: Failure | None = None

    @property
    def fault(self) -> str | None:
        """The failure in one line."""
        if self.failure is None:
            return None
        return f"{self.failure['diagnosis']['kind']}: {self.failure['what']}"


# Makes visits, and gives each back with its outcome when it ends: `in_turn`, or one from on_ray.py
Runner = Callable[[Sequence[Visit[Any]], Observer], Iterator[tuple[Visit[Any], Outcome[Any]]]]


def carry_out(visit: Visit[T], observe: Observer | None = None) -> Outcome[T]:
    """Make one visit on this machine. With no observer, its lab prints as any other does."""
    lab = visit.point.lab.target(visit.labels, fresh=visit.fresh, observe=observe)
    outcome = Outcome[T]([])
    try:
        for result in visit.work(lab):
            outcome.results.append(result)
    except ServerFailed as error:
        outcome.failure = error.record()
    return outcome


def in_turn(visits: Sequence[Visit[T]], observe: Observer) -> Iterator[tuple[Visit[T], Outcome[T]]]:
    """Make visits one after another, on this machine."""
    for visit in visits:
        yield visit, carry_out(visit, observe)


class Tour:
    """Some visits, and the time that is left for them.

    `size` counts visits. Where they differ much in length, give `size_of`, which says how large a
    request is, such as by its tokens. `size` is then in that unit. Stored answers take no time, so
    they lower the size and do not count as progress.
    """

    def __init__(
        self,
        what: str,
        size: int = 0,
        *,
        size_of: Callable[[Any], int] | None = None,
        runner: Runner = in_turn,
    ) -> None:
        self._size_left = size
        self._size_of = size_of
        self._runner = runner
        self._has_asked = False  # whether a request was sent since the last visit ended
        self._last_request = ""
        self._progress = Progress(what, size or None, note=lambda: self._last_request)

    def __enter__(self) -> Self:
        self._progress.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._progress.__exit__(*details)

    def make(self, visit: Visit[T]) -> Outcome[T]:
        """Make one visit."""
        ((_, outcome),) = self.make_all([visit])
        return outcome

    def make_all(self, visits: Sequence[Visit[T]]) -> Iterator[tuple[Visit[T], Outcome[T]]]:
        """Make visits that do not depend on each other. On Ray they may end in any order."""
        for visit, outcome in self._runner(visits, self._observe):
            if not self._size_of:
                self._count(1, took_time=self._has_asked or bool(outcome.failure))
            self._has_asked = False
            yield visit, outcome

    def expect(self, size_left: int) -> None:
        """Say how much is left, as a search does when it has learnt something."""
        self._size_left = size_left
        self._progress.plan(size_left)

    def write(self, line: str) -> None:
        """Print a line of results."""
        self._progress.write(line)

    def _observe(self, record: Any, reused: bool) -> None:
        if not reused:
            self._has_asked = True
            self._last_request = f"{record['kind']}: {record.get('outcome', 'done')}"
        if self._size_of:
            self._count(self._size_of(record), took_time=not reused)

    def _count(self, size: int, took_time: bool) -> None:
        if took_time:
            self._progress.advance(size)
        self.expect(max(self._size_left - size, 0))
