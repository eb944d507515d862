"""A tuning's conclusion: the winner, how sure its gain is, and its profile."""

from collections.abc import Iterator

from dsv4lab.conclusion import Conclusion, Sentence, clip, joined, lengths_label, say
from dsv4lab.experiments.load.concluding import caveats
from dsv4lab.experiments.points import under_load
from dsv4lab.experiments.points.contest import THROUGHPUT, Contender, Contest, save
from dsv4lab.experiments.tuning.stage import LOAD_FIGURES
from dsv4lab.lab import Lab
from dsv4lab.server import patching
from dsv4lab.verdicts import Check

PROFILE_NAME = "tuned"


def conclude(lab: Lab, contest: Contest) -> Conclusion:
    """Name the winner, and write it as a profile. It fails when no point can be ranked."""
    (lab.run.path / f"{PROFILE_NAME}.yaml").unlink(missing_ok=True)
    warnings = list(dict.fromkeys(_warnings(contest)))
    conclusion = Conclusion([], warnings, checks=_checks(contest))
    winner = contest.winner
    if not winner:
        line = say(
            "No winner was found that passed its checks and had a {figure} above zero.",
            figure=contest.rules.rank_by,
        )
        conclusion.lines = [line, _counts(contest)]
    elif winner.awaits_audit:
        line = say(
            "The best {figure} observed is with {name}. Its audit was not judged, so it is "
            "not known to be right, and no profile was written.",
            figure=contest.rules.rank_by,
            name=winner.name,
        )
        conclusion.lines = [line, _counts(contest)]
        conclusion.headlines = [("Tuning", line)]
    else:
        conclusion.lines = list(_about_the_winner(lab, contest, winner))
        conclusion.lines.append(save(winner.point.lab, winner.name, PROFILE_NAME))
        conclusion.headlines = [_headline(contest, winner)]
        conclusion.facts = {
            "winner": winner.point.settings,
            "confirmed": contest.confirmed,
            "figures": {name: winner.figure(name) for name in LOAD_FIGURES},
        }
    return conclusion


def _checks(contest: Contest) -> list[Check]:
    """A tried setting that is wrong fails nothing while another wins. The profile's own does."""
    visited = [contender for contender in contest.contenders if not contender.ruled_out]
    winner = contest.winner
    if not winner:
        checks = [contender.check() for contender in visited]
        if all(contender.judged for contender in visited):
            checks.append(Check.fact(say("a point that can be ranked"), False))
        return checks
    checks = [
        contender.check()
        for contender in visited
        if contender is contest.baseline or not contender.check().fault
    ]
    if winner.audit:
        return [*checks, winner.audit.check]
    if contest.is_audited:
        why = say("It is the profile's own setting.")
    else:
        why = say("audit.enabled is not set.")
    return [*checks, Check.not_offered(say("the audit of {name}", name=winner.name), why)]


def _warnings(contest: Contest) -> Iterator[Sentence]:
    for contender in contest.contenders:
        if contender.audit:
            yield from contender.audit.notes
        if contender.fault and contender.judged and not contender.ruled_out:
            fault = clip(contender.fault, 500)
            yield say("{name} is not ranked: {fault}", name=contender.name, fault=fault)
        if contender is contest.winner:
            for level in contender.levels:
                for line in caveats(level):
                    yield say("{name}: {line}", name=contender.name, line=line)


def _num_ranked(contest: Contest) -> int:
    return sum(bool(contender.levels) and not contender.fault for contender in contest.contenders)


def _counts(contest: Contest) -> Sentence:
    return say(
        "Points: {points}. Ranked: {ranked}. Ruled out with no launch: {out}. Levels of load: "
        "{levels}.",
        levels=sum(len(contender.levels) for contender in contest.contenders),
        points=len(contest.contenders),
        ranked=_num_ranked(contest),
        out=sum(contender.ruled_out for contender in contest.contenders),
    )


def _about_the_winner(lab: Lab, contest: Contest, winner: Contender) -> Iterator[Sentence]:
    demands = contest.rules.demands
    if demands.rate:
        where = say("{rate:g} requests a second", rate=demands.rate)
    else:
        where = say("streams = {streams}", streams=demands.streams)
    yield say(
        "The best {figure} observed at {where} is with {name}.",
        figure=contest.rules.rank_by,
        where=where,
        name=winner.name,
    )
    yield _gain(contest, winner)
    lengths = lengths_label(under_load.lengths(lab, demands))
    if winner.audit:
        yield say(
            "It passed the gates and needles at {lengths}, and the audit found no fault.",
            lengths=lengths,
        )
    else:
        yield say("It passed the gates, and needles at {lengths}.", lengths=lengths)
    yield _counts(contest)
    if patching.FAST_KERNELS in winner.point.columns:
        yield say(
            "The fast kernels were tried only with the profile's own settings, so some "
            "points ran without them. To see what a setting does by itself, compare the "
            "points with fast_kernels off."
        )


def _gain(contest: Contest, winner: Contender) -> Sentence:
    """How the winner stands against the profile's own settings."""
    baseline = contest.baseline
    if winner is baseline:
        return say("That is the profile's own setting.")
    if baseline.fault:
        fault = clip(baseline.fault, 300)
        return say("The profile's own setting is not ranked: {fault}", fault=fault)
    verdicts = {
        True: say("Fresh restarts confirmed the gain."),
        False: say("Fresh restarts did not confirm a gain of 5% or more."),
        None: say("There were too few restarts to confirm a gain."),
    }
    return say(
        "It has {ours:.4g}, against {theirs:.4g} with the profile's own setting. {verdict}",
        ours=winner.figure(contest.rules.rank_by) or 0.0,
        theirs=baseline.figure(contest.rules.rank_by) or 0.0,
        verdict=verdicts[contest.confirmed],
    )


def _headline(contest: Contest, winner: Contender) -> tuple[str, Sentence]:
    """The topic and the sentence on the run's card. Only a confirmed gain is given as advice."""
    figure = contest.rules.rank_by
    if figure == THROUGHPUT:
        figure = say("tokens a second")
    if winner is contest.baseline:
        return "What to use", say(
            "Of {count} combinations of settings under load, the profile's own did best in "
            "{figure}.",
            count=_num_ranked(contest),
            figure=figure,
        )
    did_best = say(
        "Of {count} combinations of settings under load, {name} did best in {figure}.",
        count=_num_ranked(contest),
        name=winner.name,
        figure=figure,
    )
    topic = "What to use" if contest.confirmed else "Tuning"
    return topic, joined([did_best, _gain(contest, winner)])
