"""What is stored of a tool call. docs/runs.md says what the keys mean."""

from dsv4lab.runs.records import Request


class ToolCall(Request, total=False):
    suite: str
    case: str
    content: str  # a hash of the case
    streamed: bool
    padding_tokens: int
    load_streams: int
    turns: int  # 2 if the tool's result was sent back
    detail: str  # what was wrong
    calls: str  # as JSON
    request_file: str  # in the run's prompts/, if it went wrong: its last turn, and what is right
