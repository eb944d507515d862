"""What is stored of a request of the audit. docs/runs.md says what the keys mean."""

from dsv4lab.base.files import Json
from dsv4lab.runs.records import SizedRequest


class AuditRecord(SizedRequest, total=False):
    """A needle or a story of the audit. Those that were sent together share a `batch`."""

    check: str
    probe: Json
    streams: int
    batch: str
    index: int
    key: str | None
    flaw_token: int
    flaw_text: str
    called: bool  # it has a tool call
    rambles: bool  # its loop is of whole sentences
