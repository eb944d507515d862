"""What is stored of a request of the audit. docs/runs.md says what the keys mean."""

from typing import Literal

from dsv4lab.base.files import Json
from dsv4lab.runs.records import Record, SizedRequest

CheckName = (
    Literal["short", "length", "token_count", "cache", "streams", "sampling", "long_answer"]
    | Literal["thinking", "conversations", "structured", "tools", "decode", "cache_use", "drafts"]
)


class AuditRecord(SizedRequest, total=False):
    """A needle or a story of the audit. Those that were sent together share a `batch`."""

    check: CheckName
    probe: Json
    streams: int
    batch: str
    index: int
    key: str | None  # the passkey
    flaw_token: int
    flaw_text: str
    called: bool  # it has a tool call
    rambles: bool  # its loop is of whole sentences


class Counters(Record, total=False):
    """What /metrics has counted since the server's start."""

    drafted: float  # speculative tokens
    accepted: float
    cache_hits: float | None  # in tokens. None if the server does not say
    served: int  # tokens that were read or written
