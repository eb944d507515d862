"""What the starts so far show of each mixture, and how many more it takes to call one right.

A mixture is GOOD with some of BAD's changes, which are given by their numbers. In one start, the
judge may be asked several times. Two wrong answers show the fault. But right answers prove little
if the fault shows only now and then, so their number follows from how often it has shown:

    BAD's answers in its first start     a mixture is right after
    wrong, wrong, wrong                  2 right answers
    4 wrong ones in 12                   13 right answers

A fault may also hide for a whole start. Once that has been seen, a mixture needs several starts.
Nothing here knows of servers, so a simulation can take their place.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Outcome(enum.StrEnum):
    WRONG = "wrong"
    RIGHT = "right"
    UNJUDGED = "not judged"


WRONG = Outcome.WRONG
RIGHT = Outcome.RIGHT
UNJUDGED = Outcome.UNJUDGED

Mixture = frozenset[int]
Enough = Callable[[Sequence[Outcome]], bool]  # whether the answers so far end a start
StartServer = Callable[[Mixture, Enough], list[Outcome]]  # starts a mixture, and asks its judge

MISS = 0.01  # the chance of calling a mixture right that has the fault
MISS_ON_THE_WAY = 0.15  # the same while narrowing, where a later start corrects the mistake
FIRST_ASKS = 12  # a fault that shows one time in three has then shown, in 99 cases of 100
LATER_ASKS = 3  # in a further start of a BAD that has shown nothing yet
STEADY_ASKS = 3  # a fault that shows so often in a row is taken to show every time
ASKS_TO_AGREE = 2  # wrong answers in one start, since a sound server may miss once
WRONG_ASKS_FOR_A_RATE = 4
RATE_STARTS = 3  # with all of them, stray misses would lower the rate, and so be asked for longer
STARTS_TO_GIVE_UP = 24
LOWEST_RATE = 0.07  # of starts in which a fault must show, to be searched for
MOST_REPEATS = 32  # of asks in a start, and of starts of a mixture


class Start(NamedTuple):
    mixture: Mixture
    answers: list[Outcome]
    outcome: Outcome


class OutOfStarts(Exception):
    """The limit of starts has been reached."""


class Evidence:
    """All the starts of one search."""

    def __init__(self, start_server: StartServer, max_starts: int) -> None:
        self.starts: list[Start] = []
        self._outcomes: dict[Mixture, list[Outcome]] = {}
        self._start_server = start_server
        self._max_starts = max_starts

    def start(self, mixture: Mixture) -> Outcome:
        """Start a mixture once more, and return what this start showed."""
        if len(self.starts) >= self._max_starts:
            raise OutOfStarts
        answers = self._start_server(mixture, self._rule_for_asking())
        outcome = self._outcome_of(answers)
        self.starts.append(Start(mixture, answers, outcome))
        self._outcomes.setdefault(mixture, []).append(outcome)
        return outcome

    def outcome(self, mixture: Mixture, right_starts: int = 1) -> Outcome | None:
        """What is known of a mixture. None if it needs another start."""
        outcomes = self._outcomes.get(mixture, [])
        if WRONG in outcomes:
            return WRONG
        if outcomes.count(RIGHT) >= right_starts:
            return RIGHT
        return UNJUDGED if outcomes.count(UNJUDGED) > outcomes.count(RIGHT) else None

    def mixtures(self, outcome: Outcome, right_starts: int = 1) -> list[Mixture]:
        """The mixtures that are known to have this outcome, in the order of their first starts."""
        return [each for each in self._outcomes if self.outcome(each, right_starts) is outcome]

    def with_the_fault(self) -> list[Start]:
        """The judged starts of the mixtures that have all the changes of a wrong one."""
        wrong = self.mixtures(WRONG)
        judged = [start for start in self.starts if start.outcome is not UNJUDGED]
        return [start for start in judged if any(each <= start.mixture for each in wrong)]

    @property
    def hides_in_some_starts(self) -> bool:
        """Whether one mixture has been wrong in one start, and right in another."""
        return any(WRONG in each and RIGHT in each for each in self._outcomes.values())

    @property
    def is_too_rare(self) -> bool:
        """Whether the fault has hardly come back, as after one mishap of the machine."""
        outcomes = [start.outcome for start in self.with_the_fault()]
        has_enough = len(outcomes) >= STARTS_TO_GIVE_UP
        return has_enough and outcomes.count(WRONG) < LOWEST_RATE * len(outcomes)

    def right_starts_needed(self, miss: float) -> int:
        """How many starts must be right, for a mixture with the fault to pass at most so often."""
        if not self.hides_in_some_starts:
            return 1
        return _repeats_needed([start.outcome for start in self.with_the_fault()], miss)

    def around(
        self, change: int, witness: Mixture, others: list[Mixture]
    ) -> tuple[list[Outcome], list[Outcome]]:
        """The outcomes of the starts with the witness's changes: with `change`, and without.

        Those that have one of the `others`, which are causes too, are left out.
        """
        judged = [start for start in self.starts if start.outcome is not UNJUDGED]
        exact = [start for start in judged if start.mixture - {change} == witness]
        larger = [
            start
            for start in judged
            if witness < start.mixture - {change}
            and not any(other <= start.mixture for other in others)
        ]
        if any(start.outcome is WRONG and change not in start.mixture for start in larger):
            larger = []  # some of them have a cause of their own
        with_it = [start.outcome for start in exact + larger if change in start.mixture]
        without = [start.outcome for start in exact + larger if change not in start.mixture]
        return with_it, without

    def right_starts_to_be_sure(self) -> int:
        """The same for a mixture that will be called right. A rate from few answers may be off."""
        return max(self.right_starts_needed(MISS), 1 if self._is_steady() else 2)

    def _faulty_answers(self) -> list[Outcome]:
        """The answers of the first starts in which the fault showed. They give its rate."""
        wrong_starts = [start for start in self.starts if start.outcome is WRONG][:RATE_STARTS]
        return [answer for start in wrong_starts for answer in start.answers]

    def _is_steady(self) -> bool:
        """Whether the fault has shown in every answer of the starts that have it."""
        answers = self._faulty_answers()
        return bool(answers) and RIGHT not in answers

    def _answers_needed(self) -> tuple[int, int]:
        """How many wrong answers show the fault in a start, and how many right ones its absence."""
        answers = self._faulty_answers()
        if self._is_steady():
            return ASKS_TO_AGREE, ASKS_TO_AGREE
        num_right = _repeats_needed(answers, MISS)
        first = next(start for start in self.starts if start.outcome is WRONG)
        comes_again = first.answers.count(WRONG) >= STEADY_ASKS
        return ASKS_TO_AGREE if comes_again else 1, num_right

    def _rule_for_asking(self) -> Enough:
        if not self._faulty_answers():
            most_right = LATER_ASKS if self.starts else FIRST_ASKS
            return lambda answers: _shows_a_rate(answers, most_right)
        num_wrong, num_right = self._answers_needed()
        return lambda answers: _has_decided(answers, num_wrong, num_right)

    def _outcome_of(self, answers: list[Outcome]) -> Outcome:
        if WRONG not in answers:
            return UNJUDGED if UNJUDGED in answers else RIGHT
        if not self._faulty_answers():
            return WRONG
        # One stray miss is not a fault that BAD shows far more often. Nor is it a right start.
        num_wrong, _ = self._answers_needed()
        return UNJUDGED if answers.count(WRONG) < num_wrong and RIGHT in answers else WRONG


def _has_decided(answers: Sequence[Outcome], num_wrong: int, num_right: int) -> bool:
    """After a wrong answer, so many right ones must follow it."""
    rest = list(itertools.dropwhile(lambda answer: answer is not WRONG, answers)) or answers
    is_wrong = answers.count(WRONG) >= num_wrong
    return is_wrong or rest.count(RIGHT) >= num_right or UNJUDGED in answers


def _shows_a_rate(answers: Sequence[Outcome], most_right: int) -> bool:
    """Whether the first start with the fault has been asked enough to tell how often it shows."""
    if WRONG not in answers:
        return _has_decided(answers, 1, most_right)
    if RIGHT not in answers:
        return _has_decided(answers, STEADY_ASKS, 1)
    has_enough = len(answers) >= FIRST_ASKS or UNJUDGED in answers
    return has_enough and _has_decided(answers, WRONG_ASKS_FOR_A_RATE, MOST_REPEATS)


def _repeats_needed(outcomes: list[Outcome], miss: float) -> int:
    """How many right outcomes in a row a fault with these outcomes gives at most so often."""
    num_wrong = outcomes.count(WRONG)
    rate = num_wrong / (num_wrong + outcomes.count(RIGHT) + 1)  # a little under what was seen
    return min(math.ceil(math.log(miss) / math.log(1 - rate)), MOST_REPEATS)


def by_chance(with_it: Iterable[Outcome], right_without: int) -> float:
    """The chance that every wrong start had a change, if that change makes no difference.

    This is Fisher's exact test. Five wrong starts with it and five right ones without give 1/252.
    """
    judged = [outcome for outcome in with_it if outcome is not UNJUDGED]
    num_wrong = judged.count(WRONG)
    return math.comb(len(judged), num_wrong) / math.comb(len(judged) + right_without, num_wrong)
