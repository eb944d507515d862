"""Finds the smallest set of changes that makes GOOD wrong. It knows only their numbers.

Take eight changes, of which 5 is guilty:

    0 1 2 3 4 5 6 7   wrong   BAD
                      right   GOOD
    0 1 2 3           right
    0 1 2 3 4 5       wrong   so it is 4 or 5
            4         right
              5       wrong   alone, 5 is enough
    0 1 2 3 4   6 7   right   and BAD has no other cause

If the change that was found is right alone, the search looks in the same way for its partner. If
a mixture cannot be judged, it halves the suspects in another way. If a start contradicts an earlier
one, it begins again from the smallest mixture that was wrong, and keeps all the evidence.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from dsv4lab.experiments.bisect.evidence import (
    MISS_ON_THE_WAY,
    RIGHT,
    UNJUDGED,
    WRONG,
    Evidence,
    Mixture,
    Outcome,
    OutOfStarts,
    by_chance,
)

GOOD: Mixture = frozenset()
TRIES = 12  # starts of BAD, for a fault that shows in one start of three
MAX_STARTS = 200
DOUBT = 0.002  # under 1%, since the search has picked the change that it tests
DOUBT_ON_THE_WAY = 0.05
DOUBT_OF_A_FIX = 0.05  # three starts of each side. Far fewer faults than that hide in some starts
LAST_SUSPECTS = 3
WITNESS_STARTS = 16  # a fault that shows in one start of three hides so long once in 650 times
RANDOM_HALVES = 4


class Ending(enum.StrEnum):
    FOUND = "found"
    MENDED = "mended"
    BAD_IS_RIGHT = "bad_is_right"
    BAD_NOT_JUDGED = "bad_not_judged"
    GOOD_IS_WRONG = "good_is_wrong"
    GOOD_NOT_JUDGED = "good_not_judged"
    INSEPARABLE = "inseparable"
    NOT_CONFIRMED = "not_confirmed"
    TOO_RARE = "too_rare"
    OUT_OF_STARTS = "out_of_starts"


@dataclass
class Cause:
    """Changes that make GOOD wrong together. Those with no witness only let the others start."""

    changes: Mixture
    # For each guilty change, a mixture that is right, and is wrong with that change added
    witnesses: dict[int, Mixture]

    @property
    def guilty(self) -> Mixture:
        return frozenset(self.witnesses)


@dataclass
class Result:
    ending: Ending
    causes: list[Cause] = field(default_factory=list)  # each is enough by itself
    suspects: Mixture = GOOD  # where none is blamed: the smallest mixture that was wrong
    rest: Mixture | None = None  # BAD without the causes
    rest_outcome: Outcome | None = None

    @property
    def guilty(self) -> list[int]:
        return sorted(change for cause in self.causes for change in cause.guilty)


class _Ended(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class _Contradicted(Exception):
    """A start has shown that an earlier step of the search was not sound."""


def starts_expected(num_changes: int) -> int:
    """The most starts for one guilty change, if its fault always shows and every mixture starts."""
    if num_changes == 1:
        return 2
    halvings = max(math.ceil(math.log2(num_changes / LAST_SUSPECTS)), 0)
    return min(2 + halvings + 3, 2**num_changes)


class Search:
    def __init__(self, evidence: Evidence, num_changes: int) -> None:
        self.evidence = evidence
        self.bad: Mixture = frozenset(range(num_changes))

    def run(self, tries: int = TRIES, good_first: bool = False) -> Result:
        """Confirm both ends, and search. BAD gets up to `tries` starts to show its fault."""
        try:
            if good_first:
                self._confirm_good()
            self._confirm_bad(tries)
            self._confirm_good()
            while True:
                try:
                    return self._explain()
                except _Contradicted:
                    continue
        except _Ended as end:
            ending = end.ending
        except OutOfStarts:
            ending = Ending.OUT_OF_STARTS
        return Result(ending, suspects=min(self.evidence.mixtures(WRONG), key=len, default=GOOD))

    def try_fix(self, tries: int = TRIES, earlier: Sequence[Outcome] = ()) -> Ending:
        """Whether GOOD, which is BAD with a fix, has lost the fault.

        `earlier` are the outcomes of a bisection's starts that had the guilty changes.
        """
        try:
            self._confirm_bad(tries)
            while True:
                with_it = [*earlier, *(start.outcome for start in self.evidence.with_the_fault())]
                num_right = sum(start.mixture == GOOD for start in self.evidence.starts)
                doubt = DOUBT if RIGHT in with_it else DOUBT_OF_A_FIX
                if by_chance(with_it, num_right) <= doubt:
                    return Ending.MENDED
                if num_right >= len(with_it):
                    if self.evidence.start(self.bad) is UNJUDGED:
                        return Ending.BAD_NOT_JUDGED
                elif (outcome := self.evidence.start(GOOD)) is not RIGHT:
                    return Ending.GOOD_IS_WRONG if outcome is WRONG else Ending.GOOD_NOT_JUDGED
        except _Ended as end:
            return end.ending
        except OutOfStarts:
            return Ending.OUT_OF_STARTS

    def _confirm_bad(self, tries: int) -> None:
        for _ in range(tries):
            outcome = self.evidence.start(self.bad)
            if outcome is WRONG:
                return
            if outcome is UNJUDGED:
                raise _Ended(Ending.BAD_NOT_JUDGED)
        raise _Ended(Ending.BAD_IS_RIGHT)

    def _confirm_good(self) -> None:
        if self._look(GOOD, right_starts=1) is UNJUDGED:
            raise _Ended(Ending.GOOD_NOT_JUDGED)

    # Starting

    def _start(self, mixture: Mixture) -> Outcome:
        was_right = self.evidence.outcome(mixture) is RIGHT
        was_known_to_hide = self.evidence.hides_in_some_starts
        outcome = self.evidence.start(mixture)
        if mixture == GOOD and outcome is WRONG:
            raise _Ended(Ending.GOOD_IS_WRONG)
        if self.evidence.is_too_rare:
            raise _Ended(Ending.TOO_RARE)
        has_turned_wrong = was_right and outcome is WRONG
        if has_turned_wrong or self.evidence.hides_in_some_starts != was_known_to_hide:
            raise _Contradicted
        return outcome

    def _look(self, mixture: Mixture, right_starts: int | None = None) -> Outcome:
        """A mixture's outcome. It is started only as often as is needed."""
        right_starts = right_starts or self.evidence.right_starts_needed(MISS_ON_THE_WAY)
        while (outcome := self.evidence.outcome(mixture, right_starts)) is None:
            self._start(mixture)
        return outcome

    # Searching

    def _explain(self) -> Result:
        """Take one cause after another out of BAD, until the rest is not wrong."""
        causes = []
        rest = self.bad
        outcome = WRONG
        while outcome is WRONG:
            cause = self._lone_change(rest) or self._cause_within(rest)
            causes.append(cause)
            rest -= cause.guilty or cause.changes
            outcome = self._look(rest, self.evidence.right_starts_to_be_sure())
        for cause in causes[:-1]:  # a change that is wrong in GOOD may have its cure in BAD
            with_it = rest | cause.changes
            if self._look(with_it, self.evidence.right_starts_to_be_sure()) is RIGHT:
                causes.remove(cause)
                rest = with_it
                outcome = RIGHT
        if tangled := [cause for cause in causes if not cause.guilty]:
            return Result(Ending.INSEPARABLE, [], tangled[0].changes, rest, outcome)
        # A change that is wrong by itself is guilty, however often its fault hides.
        is_plain = len(causes) == 1 and len(causes[0].changes) == 1
        if not is_plain or self.evidence.hides_in_some_starts:
            for cause in causes:
                others = [other.changes for other in causes if other is not cause]
                for change, witness in cause.witnesses.items():
                    self._rule_out_chance(change, witness, others, DOUBT)
                    if witness != GOOD and self.evidence.hides_in_some_starts:
                        # The search went this way because of lucky starts, if there were any.
                        self._look(witness, right_starts=WITNESS_STARTS)
        return Result(Ending.FOUND, causes, rest=rest, rest_outcome=outcome)

    def _lone_change(self, pool: Mixture) -> Cause | None:
        """Try the usual case first: one guilty change, whose fault always shows.

        Mostly this only gathers evidence for `_cause_within`. It answers by itself where it can
        save a start: if two wrong mixtures share one change, and BAD is right without that.
        """
        if pool != self.bad or self.evidence.hides_in_some_starts:
            return None
        _, group = self._narrow(GOOD, pool, down_to=LAST_SUSPECTS)
        suspects = sorted(group)
        if len(suspects) > LAST_SUSPECTS:
            return None
        if len(suspects) == LAST_SUSPECTS:
            first, second, third = suspects
            if self._look(frozenset({first, second})) is WRONG:
                if self._look(pool - {first}) is WRONG and self._look(pool - {second}) is RIGHT:
                    return Cause(frozenset({second}), {second: pool - {second}})
                return None
            suspects = [third]
        for change in suspects:
            if self._look(frozenset({change})) is WRONG:
                break
        return None

    def _cause_within(self, pool: Mixture) -> Cause:
        """Add one needed change after another to GOOD, until it is wrong."""
        changes = GOOD
        found_beside: dict[int, Mixture] = {}
        while self._look(changes, None if changes else 1) is not WRONG:
            # A fault that hides looks like one that needs a partner. Further starts tell which.
            for change, others in found_beside.items():
                if self.evidence.outcome(others) is RIGHT:
                    self._rule_out_chance(change, others, [], DOUBT_ON_THE_WAY)
            others, group = self._narrow(changes, pool, down_to=1)
            changes |= group
            if len(group) == 1:
                found_beside[min(group)] = others
        witnesses = {}
        for change in sorted(changes):
            if self._look(changes - {change}, right_starts=1) is WRONG:
                raise _Contradicted
            for without in (changes - {change}, found_beside.get(change), pool - {change}):
                if without is not None and self._look(without, right_starts=1) is RIGHT:
                    witnesses[change] = without
                    break
        return Cause(changes, witnesses)

    def _smallest_wrong(self, base: Mixture, pool: Mixture) -> Mixture:
        wrong = [each for each in self.evidence.mixtures(WRONG) if base <= each <= pool]
        return min(wrong, key=len)

    def _narrow(self, base: Mixture, pool: Mixture, down_to: int) -> tuple[Mixture, Mixture]:
        """A mixture with `base` that is not wrong, and the few changes that make it wrong."""
        wrong = self._smallest_wrong(base, pool)
        known_right = self.evidence.mixtures(
            RIGHT, self.evidence.right_starts_needed(MISS_ON_THE_WAY)
        )
        others = max((each for each in known_right if base <= each < wrong), key=len, default=base)
        while len(wrong - others) > down_to:
            # Where the changes so far cannot start, look for what lets them.
            accepted = {RIGHT, self.evidence.outcome(others)}
            for part in _parts(sorted(wrong - others)):
                outcome = self._look(others | part)
                if outcome is WRONG:
                    wrong = others | part
                    break
                if outcome in accepted:
                    others |= part
                    break
            else:
                break
        return others, wrong - others

    # Confirming

    def _rule_out_chance(
        self, change: int, witness: Mixture, others: list[Mixture], doubt: float
    ) -> None:
        """Start the witness with and without the change, until luck cannot be the difference."""
        while True:
            with_it, without = self.evidence.around(change, witness, others)
            if by_chance(with_it, len(without)) <= doubt:
                return
            mixture = witness if len(without) <= len(with_it) else witness | {change}
            if self._start(mixture) is UNJUDGED and self._start(mixture) is UNJUDGED:
                raise _Ended(Ending.NOT_CONFIRMED)


def _parts(suspects: list[int]) -> Iterator[Mixture]:
    """Ways to take a part of the suspects, the best first. Later ones get past a failed start."""
    whole = frozenset(suspects)
    half = len(suspects) // 2
    rng = Random(len(suspects))
    random_halves = (rng.sample(suspects, half) for _ in range(RANDOM_HALVES))
    singles = ([change] for change in suspects)
    for part in itertools.chain([suspects[:half]], random_halves, singles):
        yield frozenset(part)
        yield whole - frozenset(part)
