"""What is stored of a question to the canary. docs/runs.md says what the keys mean."""

from typing import Final, Literal

from dsv4lab.runs.records import SizedRequest

# The ways of asking, as a record's `check` has them. Each adds one thing to those before it.
WayName = Literal["alone", "cached", "together", "low top-k", "near", "far", "speculation"]
ALONE: Final = "alone"
CACHED: Final = "cached"
TOGETHER: Final = "together"
LOW: Final = "low top-k"
NEAR: Final = "near"  # in the first blocks of a pool with the real model's layout
FAR: Final = "far"
DRAFTED: Final = "speculation"
SIMPLEST_FIRST = (ALONE, CACHED, TOGETHER, LOW, NEAR, FAR, DRAFTED)


class CanaryRecord(SizedRequest, total=False):
    check: WayName
    index_topk: int
    expected_tokens: int
    key: str  # a needle's passkey
    step_errors: list[float]
    probe: str  # a probe's token
    readings: list[float]
    distance: int  # how many bytes into the KV pool its blocks were to lie
    pool_offsets: list[int]  # where its first and last block did lie
    block_bytes: int
    accepted_drafts: int  # since the server's start
