"""What is stored of a question to the canary. docs/runs.md says what the keys mean."""

from dsv4lab.runs.records import SizedRequest


class CanaryRecord(SizedRequest, total=False):
    check: str
    index_topk: int
    expected_tokens: int
    key: str
    step_errors: list[float]
    probe: str  # its token. A needle has a key instead
    readings: list[float]
    distance: int  # how many bytes into the KV pool its blocks were to lie
    pool_offsets: list[int]  # where its first and last block did lie
    block_bytes: int
    accepted_drafts: int  # since the server's start
