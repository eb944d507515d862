"""A kind of failure: the messages that show it, its figures, and what to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """`signs` and `figures` hold one phrase a line; see phrases.py.

    Of two causes the lower `rank` wins, and then the earlier. A high rank marks what is often only
    the consequence of something else.
    """

    name: str
    fix: str
    signs: str
    figures: str = ""
    rank: int = 1
