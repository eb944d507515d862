"""The needle test: hide a passkey in a long prompt, ask for it back, and judge the answer.

    lab = dsv4lab.open(stage="needle", lengths="1K,2K", depths="0,0.5,1", repeats=1)
    trials = needle.measure(lab)  # 2 lengths x 3 depths: a DataFrame of 6 rows
    needle.show(lab, trials)
    lab.conclude(needle.conclude(trials))

One such question is a trial. The trial of 1K tokens at depth 0.5 has a prompt like this:

    Notes 482913: At dawn the baker painted a ladder in town. [about 500 tokens of such filler]
    The secret retrieval key is "KITE_7913_ORBIT". [about 500 more]

    What is the secret retrieval key?

The sentence in the middle is the needle, and KITE_7913_ORBIT is its passkey. An answer that holds
the passkey has the outcome "pass". One that says KITE_7912_ORBIT has the outcome "wrong".

To follow a trial, read these files in turn:

    asking.py      asks it through `lab.measure`, which stores the record or reuses a stored one
    prompting.py   makes its prompt; wording.py lets a user change the words
    judging.py     decides its outcome
    records.py     lists what is stored of it
    concluding.py  turns the records into checks and sentences
    exhibits.py    turns the records into the heatmap and the tables
    reporting.py   says how the report's page shows them
"""

from dsv4lab.experiments.needle import asking
from dsv4lab.experiments.needle.asking import answered, ask
from dsv4lab.experiments.needle.concluding import cached_pairs, caveats, conclude
from dsv4lab.experiments.needle.exhibits import (
    heatmap,
    listing,
    matrix,
    matrix_size,
    place_of,
    show,
    verdicts,
    workload,
)
from dsv4lab.experiments.needle.judging import inspected, judge, names_a_passkey, near_miss, quoted
from dsv4lab.experiments.needle.prompting import check_lengths, filler_of, fitting, prompt, task_of
from dsv4lab.experiments.needle.wording import SHIPPED, Trial, Wording
from dsv4lab.frames import Frame, to_frame
from dsv4lab.lab import Lab

__all__ = ["Trial", "Wording", "ask", "conclude", "heatmap", "measure", "prompt", "show"]
# For the other experiments
__all__ += ["answered", "check_lengths", "filler_of", "fitting", "task_of"]
__all__ += ["inspected", "judge", "names_a_passkey", "near_miss", "quoted"]
__all__ += ["cached_pairs", "caveats", "listing", "matrix", "matrix_size", "place_of"]
__all__ += ["verdicts", "workload"]


def measure(lab: Lab, wording: Wording = SHIPPED) -> Frame:
    """Ask the trials that the profile plans, and return a row for each.

    The frame also has the trials that this stage asked before, such as those of other lengths.
    A setting that `lab.at` varied is a column.
    """
    asking.ask_planned(lab, wording)
    records = asking.answered(lab, wording)
    return to_frame({**record, **record.get("settings", {})} for record in records)
