"""How often the search of `dsv4lab bisect` is right, and its starts, on simulated servers.

    python scripts/bench_bisect.py [SEEDS]

Each seed plants its own guilty changes among 20. No server is started.
"""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from dsv4lab.experiments.bisect.evidence import (
    RIGHT,
    UNJUDGED,
    WRONG,
    Enough,
    Evidence,
    Mixture,
    Outcome,
)
from dsv4lab.experiments.bisect.narrowing import MAX_STARTS, Ending, Search

CHANGES = 20


@dataclass(frozen=True)
class World:
    """A kind of fault."""

    causes: tuple[int, ...] = (1,)  # the size of each set of changes that is enough for it
    per_answer: float = 1  # how often it shows, in a start that has it
    per_start: float = 1  # how often a start has it
    needs: int = 0  # so many changes each cannot start without another one
    cured: bool = False  # another change gives the fault too, unless a third one is there
    stray: float = 0  # how often a sound server gives a wrong answer


WORLDS = {
    "one change": World(),
    "two that are wrong only together": World((2,)),
    "three that are wrong only together": World((3,)),
    "two that are each wrong": World((1, 1)),
    "one, in one answer of three": World(per_answer=1 / 3),
    "a pair, in one answer of three": World((2,), per_answer=1 / 3),
    "one, in one start of three": World(per_start=1 / 3),
    "one, in two starts of three": World(per_start=2 / 3),
    "a pair, in one start of three": World((2,), per_start=1 / 3),
    "one, and 3 changes need another to start": World(needs=3),
    "a pair, and 3 changes need another to start": World((2,), needs=3),
    "one, in one answer of three, and 3 need another": World(per_answer=1 / 3, needs=3),
    "one, and another change whose cure BAD has too": World(cured=True),
    "one, and sound servers miss 1 answer in 50": World(stray=0.02),
    "one, in one answer of three, and 1 in 50 is missed": World(per_answer=1 / 3, stray=0.02),
    "none: every server misses one answer in three": World((), stray=1 / 3),
}


class Trial(NamedTuple):
    found: bool  # it blamed all the guilty changes, and no other
    blamed_an_innocent: bool
    passed_a_wrong_profile: bool
    starts: int


def _answers(world: World, rng: Random, has_the_fault: bool, enough: Enough) -> list[Outcome]:
    """What the judge says in one start."""
    is_faulty = has_the_fault and rng.random() < world.per_start
    rate = world.per_answer if is_faulty else world.stray
    answers: list[Outcome] = []
    while not enough(answers):
        answers.append(WRONG if rng.random() < rate else RIGHT)
    return answers


def simulate(world: World, seed: int) -> Trial:
    rng = Random(seed)
    guilty = rng.sample(range(CHANGES), sum(world.causes))
    unused = iter(guilty)
    causes = [{next(unused) for _ in range(size)} for size in world.causes]
    needs = [rng.sample(range(CHANGES), 2) for _ in range(world.needs)]
    harmful, cure = rng.sample(sorted(set(range(CHANGES)) - set(guilty)), 2)

    def has_the_fault(mixture: Mixture) -> bool:
        lacks_the_cure = world.cured and harmful in mixture and cure not in mixture
        return lacks_the_cure or any(cause <= mixture for cause in causes)

    def start_server(mixture: Mixture, enough: Enough) -> list[Outcome]:
        if any(change in mixture and needed not in mixture for change, needed in needs):
            return [UNJUDGED]
        return _answers(world, rng, has_the_fault(mixture), enough)

    evidence = Evidence(start_server, MAX_STARTS)
    result = Search(evidence, CHANGES).run()
    rest_is_wrong = has_the_fault(result.rest or frozenset())
    return Trial(
        found=bool(guilty) and set(result.guilty) == set(guilty),
        blamed_an_innocent=not set(result.guilty) <= set(guilty),
        passed_a_wrong_profile=result.rest_outcome is RIGHT and rest_is_wrong,
        starts=len(evidence.starts),
    )


def useless_fix_passes(world: World, seed: int) -> bool:
    """Whether `try-fix`, with no bisection before it, calls a fix that changes nothing mended."""
    rng = Random(seed)
    evidence = Evidence(lambda mixture, enough: _answers(world, rng, True, enough), MAX_STARTS)
    return Search(evidence, 1).try_fix() is Ending.MENDED


def table(seeds: int) -> Iterator[str]:
    yield "| Guilty | Found | An innocent blamed | A wrong profile passed | Starts: median | most |"
    yield "|---|---|---|---|---|---|"
    for name, world in WORLDS.items():
        trials = [simulate(world, seed) for seed in range(seeds)]
        found, innocent, passed, starts = zip(*trials, strict=True)
        shares = " | ".join(f"{statistics.fmean(each):.1%}" for each in (found, innocent, passed))
        yield f"| {name} | {shares} | {statistics.median(starts):.0f} | {max(starts)} |"
    for name, world in WORLDS.items():
        if world.causes == (1,) and world.per_answer * world.per_start < 1 and not world.needs:
            share = statistics.fmean(useless_fix_passes(world, seed) for seed in range(seeds))
            yield f"A useless fix passes in {share:.1%}: {name}"


if __name__ == "__main__":
    for line in table(int(sys.argv[1]) if sys.argv[1:] else 2000):
        print(line, flush=True)
