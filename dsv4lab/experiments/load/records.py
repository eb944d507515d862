"""What is stored of a request under load. docs/runs.md says what the keys mean."""

from dsv4lab.runs.records import Request


class Stream(Request, total=False):
    """One request of a load level. The level's own record has `vllm bench serve`'s keys."""

    batch: str
    sent_s: float
    ttft_s: float | None
    last_token_s: float | None
    gaps_ms: list[float]
    waited_s: float  # for a busy server. It is part of the other times
    late_s: float  # after its planned arrival, from which the other times count
