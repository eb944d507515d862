"""The audit: under which condition does a server that is up give wrong answers?

    print(*audit.cost(lab))
    result = audit.examine(lab)
    lab.conclude(audit.conclude(result))

It needs of the model only that it finds a needle. Take a server that loops on every prompt of more
than 256 tokens. The audit's needles of 254, 255 and 256 tokens are right, and that of 257 is
garbled. It asks 258, 259 and 260 too, to tell a length from a single boundary. They are all wrong,
so it reports "Past some prompt length (right at 256 tokens, wrong at 257; ...)", says what to try,
and stores the request, which `dsv4lab audit --replay` can send again.

examining.py lists the checks in their order, and state.py shows what a check works with.
"""

from collections.abc import Iterator
from typing import Any

from dsv4lab import verdicts
from dsv4lab.base.files import Json
from dsv4lab.experiments import row_of, stats
from dsv4lab.experiments.audit import replay
from dsv4lab.experiments.audit.concluding import conclude
from dsv4lab.experiments.audit.costs import cost, example
from dsv4lab.experiments.audit.examining import examine
from dsv4lab.experiments.audit.exhibits import figure, listing, show, table

__all__ = [
    "conclude",
    "cost",
    "examine",
    "example",
    "figure",
    "listing",
    "replay",
    "show",
    "table",
]


def paired(first: list[Any], second: list[Any]) -> Iterator[Json]:
    """A row of `compare` for each check that both runs have, and that one of them judged."""
    old = _stored_statuses(first)
    new = _stored_statuses(second)
    for check in old:
        if check not in new:
            continue
        pair = old[check], new[check]
        if verdicts.PASSED in pair or verdicts.FAILED in pair:
            change = stats.SAME if old[check] == new[check] else stats.TURNS.get(pair, stats.UNLIKE)
            yield row_of(f"audit, {check}", pair, change)


def _stored_statuses(records: list[Any]) -> dict[str, str]:
    for record in records:
        if record["kind"] == "audit_checks":
            return dict(record["statuses"])
    return {}
