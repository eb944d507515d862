"""A short question of the gates that went wrong, for a bug report."""

from collections.abc import Iterator

from dsv4lab.experiments.launch.gating import holds
from dsv4lab.report.bug_report.runner import Asked, CannotTell, Wrong
from dsv4lab.report.bug_report.symptom import (
    FailedStage,
    Request,
    Symptom,
    got,
    tries_for,
    went_wrong,
    what_is_wrong,
)


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    of_the_gates = [record for record in stage.of("short") if "gates" in record]
    of_the_last_start = [r for r in of_the_gates if r["gates"] == of_the_gates[-1]["gates"]]
    for question in dict.fromkeys(record["ask"] for record in of_the_last_start):
        alike = [record for record in of_the_last_start if record["ask"] == question]
        record = alike[-1]
        expect = {"text": record["expect"], "model": stage.strength(record)}
        request = Request(stage.body(record, question, "chat"), expect)
        expected = f"A reply that holds {record['expect']!r}."
        if went_wrong(record):
            title = what_is_wrong(record, "a wrong answer") + " on a short question"
            yield Symptom(
                title, expected, got(record), record, [[request]], judge_short, tries_for(alike)
            )
        elif len({each["answer"].strip() for each in alike}) > 1:
            answers = "\n".join(map(got, alike))
            title = "greedy answers to one question differ"
            rounds = [[request]] * len(alike)
            yield Symptom(
                title, "The same reply each time.", answers, record, rounds, judge_short, 8
            )


def judge_short(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply holds what is expected, is not garbled, and is the same each time."""
    for each in asked:
        wanted = each.expect["text"]
        given = f"{each.prompt} {wanted}"
        reply = each.reply.inspected(given, each.expect["model"], copies=wanted in each.prompt)
        is_right = holds(reply.text, wanted)
        if reply.finish_reason == "length" and not (is_right or reply.garbled):
            raise CannotTell(f"the tokens ran out: {reply.text[:300]!r}")
        if reply.garbled or not is_right:
            yield Wrong(f"expected {wanted!r}, got {reply.text[:300]!r}")
    if len(answers := {each.reply.text.strip()[:300] for each in asked}) > 1:
        yield Wrong(f"greedy answers differ: {sorted(answers)}")
