"""What the three measurements share: how a row tells of a failed request or a flawed answer."""

from collections.abc import Sequence
from typing import TypedDict

from dsv4lab.client import form
from dsv4lab.client.reply import server_fault
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.runs.records import Request

WRONG_PASSKEY = "a wrong key, or none"  # a kind of flaw, as records store it
REFUSED = say("The server refused requests, or read only a part of them. Mend that, and ask again.")


class Failure(TypedDict, total=False):
    """The columns that a row has if something went wrong."""

    error: str | None
    lost: bool  # the error is the server's fault
    flaw: str


def error_columns(record: Request) -> Failure:
    if not record["error"]:
        return {}
    return {"error": record["error"], "lost": server_fault(record)}


def show_a_fault(rows: Sequence[Failure]) -> bool:
    return any(row.get("flaw") or row.get("lost") for row in rows)


def describe(name: Sentence, rows: Sequence[Failure], num_asked: int) -> list[Sentence]:
    """Sentences on the failed requests and the flawed answers among these rows."""
    lines = []
    if errors := [row["error"] for row in rows if row.get("error")]:
        lines.append(unanswered(name, len(errors), num_asked, errors[0]))
    if flaws := [row["flaw"] for row in rows if row.get("flaw")]:
        lines.append(say("For {what}, an answer had {flaw}.", what=name, flaw=flaw_label(flaws[0])))
    return lines


def unanswered(name: Sentence, count: int, total: int, first_error: str | None) -> Sentence:
    return say(
        "For {what}, {count} of {total} requests got no usable answer. The first: {error}",
        what=name,
        count=count,
        total=total,
        error=clip(first_error or "", 300),
    )


def flaw_label(kind: str) -> Sentence:
    return say("a wrong key, or none") if kind == WRONG_PASSKEY else form.describe(kind)
