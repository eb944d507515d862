"""The audit's tables and its figure."""

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, clip, lengths_label, say
from dsv4lab.display import Figure
from dsv4lab.experiments.audit.examining import CHECKS
from dsv4lab.experiments.audit.judging import is_right
from dsv4lab.experiments.audit.records import AuditRecord, CheckName
from dsv4lab.experiments.audit.state import AuditResult
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

ASKS: dict[CheckName, Sentence] = {
    "short": say("a short needle, alone and greedy"),
    "length": say("needles of each length, in the middle and at the start"),
    "token_count": say(
        "each remainder modulo 4; at and beside multiples of the window and the block"
    ),
    "cache": say("the same needles again, from the prefix cache"),
    "streams": say("many needles at once, each with its own key"),
    "sampling": say("many sampled stories, against a greedy one"),
    "long_answer": say("one long sampled answer"),
    "thinking": say("many needles with thinking on, whole and streamed"),
    "conversations": say("a needle in chats of several shapes"),
    "structured": say("JSON, asked for with response_format"),
    "tools": say("chats with tools offered, called and answered"),
    "decode": say("the logprobs of decoding, against a prefill of the same tokens"),
    "cache_use": say("needles again at the end, when the cache has been used"),
    "drafts": say("how many speculative tokens were accepted for the needles"),
}
COLUMNS = (
    *("check", "streams", "prompt_tokens", "cached_tokens", "completion_tokens", "outcome"),
    *("flaw", "key", "answer", "seconds", "error"),
)


def listing(result: AuditResult) -> Frame:
    """A row for each needle and story."""
    rows = [{**record, "answer": clip(record["answer"], 200)} for record in result.replies]
    return to_frame(rows, *COLUMNS)


def table(result: AuditResult) -> Frame:
    """A row for each check."""
    return to_frame(
        {"check": check, "asks": ASKS[check], "status": status}
        for check, status in result.statuses.items()
    )


@display.drawing
def figure(result: AuditResult) -> Figure | None:
    """Draw each reply by its check and its length, and mark those that were not right."""
    records = [record for record in result.replies if record["prompt_tokens"]]
    if not records:
        return None
    rows = [check for check in CHECKS if any(record["check"] == check for record in records)]
    drawn, (axes,) = display.panels(1, 7, 0.4 * len(rows) + 1.2)

    def draw(chosen: list[AuditRecord], shift: float, look: Json) -> None:
        if chosen:
            tokens = [(r["prompt_tokens"] or 0) + (r["completion_tokens"] or 0) for r in chosen]
            heights = [rows.index(record["check"]) + shift for record in chosen]
            axes.plot(tokens, heights, ls="", **look)

    right = [record for record in records if is_right(record)]
    others = [record for record in records if not is_right(record)]
    draw(right, -0.15, {"label": "right", "marker": "o", "color": display.BLUE, "alpha": 0.5})
    draw(others, 0.15, {"label": "not right", "marker": "x", "color": display.RED, "mew": 2})
    low, high = (max(int(end), 1).bit_length() for end in axes.dataLim.intervalx)
    ticks = [2**power for power in range(low - 1, high + 1)]
    display.log_x(axes, ticks, [lengths_label([tick]) for tick in ticks])
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="tokens of the prompt and the reply", ylim=(len(rows) - 0.5, -0.5))
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return drawn


def show(lab: Lab, result: AuditResult) -> None:
    """Show the checks and every request, and keep them for the report."""
    lab.table("checks", "Checks", table(result))
    lab.figure("replies", "Replies by check and length", figure(result))
    lab.table("requests", "Every request", listing(result), folded=True)
