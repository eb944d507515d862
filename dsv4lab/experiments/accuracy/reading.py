"""What a fingerprint shows: that the server agrees with itself, and whether the model changed."""

from collections import Counter
from dataclasses import replace

from dsv4lab.base import files
from dsv4lab.client import form
from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.accuracy import comparing, fingerprint
from dsv4lab.experiments.accuracy.comparing import Fingerprint, Part
from dsv4lab.experiments.accuracy.records import FingerprintRecord
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.experiments.needle.indexer import idle_indexer
from dsv4lab.lab import Lab
from dsv4lab.verdicts import Check

ECHO_END_CHARS = 20  # of a prompt, by which its end is found in a reply that repeats it


def by_itself(lab: Lab, records: list[FingerprintRecord], taken: Fingerprint | None) -> Conclusion:
    """Judge what needs no other run: the answers, their form, and their noise under load."""
    name = say("the fingerprint")
    if not records:
        why = say("It was not taken. Run the whole notebook.")
        return Conclusion([], checks=[Check.not_made(name, why)])
    conclusion = _form(lab, records)
    if fingerprint.has_no_logprobs(records):
        check = Check.on(name, records, planned=0, judged=0)
        conclusion.checks.append(replace(check, not_applying=say("The server gives no logprobs.")))
        return conclusion
    conclusion += _answers(lab, records)
    if taken:
        conclusion += _noise(lab, taken)
    return conclusion


def _answers(lab: Lab, records: list[FingerprintRecord]) -> Conclusion:
    """One check for each length and asking. After a request that was no use, none was sent."""
    conclusion = Conclusion([])
    last = records[-1]
    groups = stats.grouped(records, "length", "asking")
    texts = fingerprint.texts(AccuracySettings.of(lab.profile).lengths)
    for length, planned in Counter(length for length, _ in texts).items():
        names = {
            "alone": say("{length} texts, alone", length=length),
            "busy": say("{length} texts, among other streams", length=length),
        }
        for asking, name in names.items():
            group = groups.get((length, asking), [])
            judged = sum(map(fingerprint.is_usable, group))
            check = Check.on(name, group, planned=planned, judged=judged)
            if judged < planned:
                fault = any(map(fingerprint.is_lost, group))
                check = replace(check, fault=fault, missing=fingerprint.why_unusable(last))
            conclusion.checks.append(check)
    if fingerprint.is_lost(last):
        conclusion.lines.append(fingerprint.why_unusable(last))
    return conclusion


def _form(lab: Lab, records: list[FingerprintRecord]) -> Conclusion:
    """Fail on garbled text, which can agree with itself too. A stand-in may babble on raw text."""
    if lab.strength == "weak":
        return Conclusion([])
    texts = fingerprint.texts(AccuracySettings.of(lab.profile).lengths)
    prompts = {files.digest(text): text for _, text in texts}
    replies = []
    for record in records:
        prompt = prompts[record["text"]]
        written = record["answer"].split(prompt[-ECHO_END_CHARS:], 1)[-1]
        flaw = form.find(written, prompt, cut=True, model="weak", copies=True)
        if not written and record["finish_reason"] == "length":
            flaw = form.Flaw(form.EMPTY, 0)
        replies.append({**record, "answer": written, "flaw": flaw and flaw.kind})
    lines = stats.Cell(replies).flaws()
    if not lines:
        return Conclusion([])
    garbled = Check.fact(say("the form of the fingerprint's replies"), False)
    return Conclusion(lines, checks=[garbled], facts={"faulty": True})


def _noise(lab: Lab, taken: Fingerprint) -> Conclusion:
    parts = comparing.distances(taken)
    line = say(
        "The fingerprint has {steps} steps. Among other streams it moves by {noise:.2g}.",
        steps=sum(map(len, parts.values())),
        noise=comparing.noise(taken),
    )
    longest = max(AccuracySettings.of(lab.profile).lengths, default=1)
    conclusion = Conclusion([line], idle_indexer(lab.profile, longest))
    for part, gaps in parts.items():
        name = say("agreement with itself in {part}", part=part)
        if comparing.noise(taken, part) > comparing.WORST_NOISE:
            conclusion.checks.append(Check.fact(name, False))
        elif len(gaps) < comparing.FEWEST_STEPS:
            why = say("The replies ended too soon to be compared. Run the audit.")
            conclusion.checks.append(Check.not_made(name, why))
        else:
            conclusion.checks.append(Check.fact(name, True))
    if tokens := comparing.impossible_tokens(taken):
        conclusion.lines.append(
            say(
                "It wrote {token}, which it all but ruled out when it was asked the same again.",
                token=repr(tokens[0]),
            )
        )
        conclusion.checks.append(Check.fact(say("the tokens that it wrote"), False))
    if any(check.fault for check in conclusion.checks):
        conclusion.lines.append(
            say("That is no rounding: the server does not agree with itself. Run the audit.")
        )
    return conclusion


def with_no_baseline(lab: Lab) -> Conclusion:
    why = say(
        "Nothing was compared. To compare another run with it, set against to {path}",
        path=str(lab.run.path / fingerprint.FILE),
    )
    return Conclusion([], checks=[Check.not_offered(say("a change of the model"), why)])


def against(
    taken: Fingerprint, baseline: Fingerprint, parts: list[Part], has_scores: bool
) -> Conclusion:
    """One check for each part of this fingerprint. It holds if the baseline's part is alike.

    `has_scores` says that a task's cases are compared too. They then stand in for a noisy part.
    """
    compared = {part.part: part for part in parts}
    checks = []
    for label in comparing.distances(taken):
        name = say("a change in {part}", part=label)
        part = compared.get(label)
        if not part:
            why = say("The other fingerprint lacks this length. Take both with the same lengths.")
            checks.append(Check.not_made(name, why))
        elif part.verdict in (stats.SAME, stats.CHANGED):
            checks.append(Check.fact(name, part.verdict == stats.SAME))
        elif part.limit <= comparing.WIDEST_LIMIT or part.is_over_the_limit:
            why = say("Too few steps differ to be sure. Compare another start of each server.")
            checks.append(Check.not_made(name, why))
        elif has_scores:
            why = say("The noise could hide a real change, so the task's scores decide.")
            checks.append(Check.not_offered(name, why))
        else:
            why = say("The noise could hide a real change. Set accuracy.task in both runs.")
            checks.append(Check.not_made(name, why))
    line = _in_words(parts)
    lines = [line, say("The other one: {source}", source=baseline.source)]
    return Conclusion(lines, checks=checks, headlines=[("Accuracy", line)])


def _in_words(parts: list[Part]) -> Sentence:
    alike = [part for part in parts if part.verdict == stats.SAME]
    over = [part for part in parts if part.is_over_the_limit]
    if over:
        changed = [part for part in over if part.verdict == stats.CHANGED]
        names = ", ".join(part.part for part in changed or over)
        if changed:
            line = say("The model has changed in: {parts}.", parts=names)
        else:
            line = say(
                "The model may have changed in: {parts}. Too few steps differ to be sure.",
                parts=names,
            )
        worst = max(changed or over, key=lambda part: part.distance or 0)
        return say(
            "{line} The largest distance is {distance:.2g}, against a limit of {limit:.2g}.",
            line=line,
            distance=worst.distance or 0,
            limit=worst.limit,
        )
    if alike:
        return say(
            "No change was found in: {parts}. One below {limit:.2g} would not show.",
            parts=", ".join(p.part for p in alike),
            limit=max(p.limit for p in alike),
        )
    return say("The two fingerprints have too little in common to be compared.")
