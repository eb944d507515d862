"""Errors that are shown as one message, without a traceback."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches


class LabError(Exception):
    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the stack."""
        return [f"{type(self).__name__}: {self}"]


class BadInput(LabError):
    """The user asked for something that cannot be done."""

    exit_status = 2


class Failed(LabError):
    """What was examined does not work."""


class NotJudged(LabError):
    """Nothing failed, and the evidence is missing or too thin to pass."""

    exit_status = 3


class Stopped(Failed):
    """The user stopped the server on purpose."""


class TooLong(Failed):
    """The server refused a prompt, as it does one over its limit."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error about `word`, or nothing when no name is close."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def refuse_twins(names: Iterable[str], what: str) -> None:
    """Raise if a name comes twice, since the second would silently take the place of the first."""
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInput(f"Two {what} are called {name}. Give one another name.")
