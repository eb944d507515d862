"""Tool calls under every condition that production sees, and what their outcomes show.

    lab = dsv4lab.open(stage="tool_calls", suites="two_turn")
    calls = tool_calls.measure(lab)
    tool_calls.show(lab, calls)
    lab.conclude(tool_calls.conclude(calls, lab.profile, lab.strength))

A case is one question with its tools. The first case of `two_turn` asks for the code of locker 12.
The model must call `get_locker_code(locker=12)`. It then gets the result, and must repeat it.

A condition is a way to ask: whole or streamed, after a long prompt, and among other streams. The 2
cases of `two_turn` give 4 calls, whole and streamed. With `long_prompt_tokens` and `load_streams`
set too, they give 16.

    cases.py        the cases: ours, BFCL's, and those of a user's file, which tool_files.py reads
    asking.py       asks a case under a condition
    judging.py      decides a call's outcome
    concluding.py   has a check for each suite under each condition
    reading.py      has the tables and the figure
    speculation.py  asks the same requests with and without speculative decoding
"""

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments.tool_calls import asking
from dsv4lab.experiments.tool_calls.asking import ask, messages_of
from dsv4lab.experiments.tool_calls.concluding import conclude
from dsv4lab.experiments.tool_calls.conditions import Condition
from dsv4lab.experiments.tool_calls.reading import rates, rates_figure, show, verdicts
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab
from dsv4lab.report.presentation import PUBLISHED

__all__ = ["Condition", "ask", "conclude", "measure", "messages_of", "rates", "show"]
# For the report and for `compare`
__all__ += ["published", "rates_figure", "verdicts"]


def measure(lab: Lab) -> Frame:
    """Ask the calls that the profile plans, and return a row for each.

    The frame also has the calls that this stage asked before.
    """
    planned = asking.ask_planned(lab)
    return to_frame(asking.answered(lab, planned))


def published(lab: Lab, study: Json) -> Conclusion | None:
    """What a published study says of its tool calls."""
    if "bfcl" not in study:
        return None
    line = say(
        "Exact calls on the study's own BFCL subset: {low} to {high} of {total}.", **study["bfcl"]
    )
    return Conclusion([line], checks=[PUBLISHED])
