"""A sweep of several settings at once, ranked by a figure of load. The winner becomes a profile.

    # tuning.keys: {max-num-seqs: [16, 64], max-num-batched-tokens: [2K, 8K]}
    points = tuning.plan(lab)         # those 4, and the profile's own if it is another
    contest = tuning.measure(points)  # every point once, and the better ones again
    tuning.conclude(lab, contest)     # names the winner, and writes tuned.yaml

experiments/points/contest.py holds the rounds, which the GEMM check uses too.
"""

from dsv4lab.experiments.points.contest import Contest
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.tuning.concluding import conclude
from dsv4lab.experiments.tuning.planning import cost, plan, rules

__all__ = ["conclude", "cost", "measure", "plan"]


def measure(points: list[Point], audit: bool | None = None) -> Contest:
    """Visit the points in rounds, and audit the winner if the profile enables the audit."""
    from dsv4lab.experiments import audit as auditor
    from dsv4lab.experiments.audit.stage import AuditSettings

    profile = points[0].lab.profile
    if audit is None:
        audit = AuditSettings.of(profile).enabled
    contest = Contest(points, rules(profile))
    contest.run(auditor if audit else None)
    return contest
