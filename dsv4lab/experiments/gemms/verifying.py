"""Whether the server is faster with the new rows, and still right."""

from dsv4lab import profile
from dsv4lab.conclusion import say
from dsv4lab.experiments.gemms import new_rows
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.points.contest import THROUGHPUT, Contest, Rules
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.points.under_load import Demands
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile

# The names of the two points. They label the records, and so are a part of their ids.
WITHOUT = say("without the new rows")
WITH = say("with the new rows")
USUAL_ROUNDS = 4
FEWEST_ROUNDS = 3  # that can confirm a gain


def rules(settings: Profile) -> Rules:
    """Throughput decides. The rounds and needles are the tuning's, where that is installed."""
    num_rounds = profile.value(settings, "tuning.rounds") or USUAL_ROUNDS
    lengths = profile.value(settings, "tuning.lengths") or []
    demands = Demands(GemmSettings.of(settings).streams, rate=None, lengths=lengths)
    return Rules(demands, max(num_rounds, FEWEST_ROUNDS), rank_by=THROUGHPUT)


def without_new_rows(lab: Lab) -> Point:
    return Point(lab, WITHOUT)


def verify(lab: Lab, tuned: Rows) -> Contest | None:
    """Start the server with and without the new rows in turn, and audit it with them."""
    from dsv4lab.experiments import audit

    if not any(shape["row"] for shape in to_rows(tuned)):
        return None
    with_new_rows = Point(lab.at({"patches.gemm_tables": new_rows.write(lab, tuned)}), WITH)
    contest = Contest([without_new_rows(lab), with_new_rows], rules(lab.profile))
    contest.run(auditor=None)  # only a confirmed gain is worth an audit
    if contest.winner and contest.winner is not contest.baseline and contest.confirmed:
        print("Auditing the server with the new rows.")
        contest.winner.submit_to(audit)
    return contest


def restarts(contest: Contest | None) -> Frame:
    """A row for each fresh start of the comparison."""
    rows = []
    if contest:
        for contender in contest.contenders:
            for number, level in enumerate(contender.levels, 1):
                rows.append({**level, "rows": contender.name, "round": number})
    return to_frame(rows, "rows", "round", THROUGHPUT, "median_ttft_ms", "median_tpot_ms")
