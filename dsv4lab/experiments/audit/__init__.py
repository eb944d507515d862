"""The audit: under which condition does a server that is up give wrong answers?

It needs of the model only that it finds a needle. This module says what an audit will cost, runs
its checks in order, and reads the result.
"""

from collections.abc import Iterator
from typing import Any

from dsv4lab import display
from dsv4lab.conclusion import Conclusion, Sentence, clip, lengths_label, say, seconds_label
from dsv4lab.errors import Failed, Stopped
from dsv4lab.experiments import Experiment, Figure, Json, Lab, row_of, stats
from dsv4lab.experiments.audit import decoding, lengths, replay, stories, streams
from dsv4lab.experiments.audit.probes import SHORT_ANSWER_TOKENS, TEXT, NoAnswer, Refused
from dsv4lab.experiments.audit.state import Audit, is_right
from dsv4lab.experiments.sweep.series import idle_indexer
from dsv4lab.frames import Frame, to_frame
from dsv4lab.profile.flags import speculation

CHECKS = ("short", "length", "token_count", "cache", "streams", "sampling", "long_answer", "decode")
OPTIONAL = ("sampling", "long_answer")
LATER = {
    "streams": streams.check,
    "sampling": stories.sampling,
    "long_answer": stories.long_answer,
    "decode": decoding.check,
}


def cost(lab: Lab) -> list[Sentence]:
    """What the audit of a healthy server asks for. The time comes from this run's needles."""
    audit = Audit(lab)
    settings, groups = audit.settings, audit.counts
    sizes = [n for group in groups for n in group] + [group[-1] for group in groups[2:]]
    again = [group[-1] for group in groups]
    sizes += streams.sizes(audit, [group[0] for group in groups], settings.streams)
    sizes += [min(group[0], streams.LONGEST_TOKENS) for group in groups[2:3]] * 2
    written = settings.samples * SHORT_ANSWER_TOKENS + min(settings.output_tokens, audit.limit)
    requests = len(sizes) + 4 * len(again) + settings.samples + decoding.CUTS + 6
    facts = {"requests": requests, "prompt": sum(sizes), "again": sum(again), "output": written}
    lines = [say(TEXT["cost"], **facts)]
    timed = [r for r in stats.cold(lab.run.records.of("needle")) if r["outcome"] == "pass"]
    if rates := {r["target_tokens"]: r["seconds"] / r["target_tokens"] for r in timed}:
        seconds = sum(n * rates[min(rates, key=lambda seen: abs(seen - n))] for n in sizes)
        lines.append(say(TEXT["time"], time=seconds_label(max(seconds, 1))))
    return [*lines, say(TEXT["more"])]


def example(lab: Lab) -> str:
    """The first prompt that the audit sends."""
    audit = Audit(lab)
    return audit.asker.request(audit.needle(audit.counts[0][0])).prompt


def examine(lab: Lab) -> Audit:
    """Make every check. A check whose result would only repeat an earlier finding is skipped."""
    audit, why = Audit(lab), say(TEXT["hidden"])
    try:
        before = decoding.draft_counts(lab, "before")
        lengths.Lengths(audit).run()
        decoding.drafts(audit, before)
        for check, make in LATER.items() if len(audit.sound_tokens) > 1 else ():
            audit.asker.check = check
            try:
                make(audit)
            except Refused as error:  # a story may ask for a seed or a length that is not offered
                if check not in OPTIONAL:
                    raise
                audit.made.discard(check)
                audit.skip(check, say(TEXT["refused"], error=error.reason))
    except NoAnswer as error:
        why = say(TEXT["stopped"])
        _unanswered(audit, error)
    for check in CHECKS:
        if audit.status(check) == "skipped" and check not in dict(audit.skipped):
            audit.skip(check, why if audit.findings else say(TEXT["no_lengths"]))
    statuses = {check: audit.status(check) for check in (*CHECKS, "drafts")}
    id = "audit checks" if lab.stage == "audit" else f"audit checks in {lab.stage}"
    lab.backend.store({"kind": "audit_checks", "id": id, "statuses": statuses})
    return audit


def _unanswered(audit: Audit, error: NoAnswer) -> None:
    """Make a finding of a request with no answer, and have the server's state diagnosed."""
    first, condition = error.probes[:1], say(TEXT["when logprobs"])
    if first and first[0].sampled and audit.asker.check == "sampling":
        condition = stories.WHEN_SAMPLING
    elif len(error.probes) > 1:
        condition = say(TEXT["when many"], streams=len(error.probes))
    elif first and first[0].tokens:
        name = "when cache" if audit.asker.check == "cache" else "when truncated"
        condition = say(TEXT[name], tokens=first[0].tokens)
    elif first:
        condition = say(TEXT["when writing"], tokens=first[0].output_tokens)
    rounds = [error.probes] * (1 + (audit.asker.check == "cache")) if first else []
    audit.find(audit.asker.check, condition, error.record, *rounds, advice=say(TEXT["try failed"]))
    try:
        audit.lab.backend.recover(error.record)
    except Failed as lost:  # it is recorded, and the finding stands
        if isinstance(lost, Stopped):
            raise


def _statuses(audit: Audit) -> dict[str, str]:
    """Each check's status. That of drafts applies only where the server is known to speculate."""
    speculates = "drafts" in audit.made or speculation(audit.lab.profile.engine.flags)
    return {check: audit.status(check) for check in ((*CHECKS, "drafts") if speculates else CHECKS)}


def listing(audit: Audit) -> Frame:
    """A row for each needle and story."""
    names = ("check", "streams", "prompt_tokens", "cached_tokens", "completion_tokens", "outcome")
    rows = [{**r, "answer": clip(r["answer"], 200)} for r in audit.asker.records.values()]
    return to_frame(rows, *names, "flaw", "key", "answer", "seconds", "error")


def table(audit: Audit) -> Frame:
    """A row for each check."""
    rows = _statuses(audit).items()
    return to_frame({"check": c, "asks": say(TEXT[f"about {c}"]), "status": s} for c, s in rows)


@display.drawing
def figure(audit: Audit) -> Figure | None:
    """Draw each reply by its check and its length, and mark those that were not right."""
    if not (records := [r for r in audit.asker.records.values() if r["prompt_tokens"]]):
        return None
    rows = [check for check in CHECKS if any(record["check"] == check for record in records)]
    drawn, (axes,) = display.panels(1, 7, 0.4 * len(rows) + 1.2)
    right: Json = {"label": "right", "marker": "o", "color": display.BLUE, "alpha": 0.5}
    wrong: Json = {"label": "not right", "marker": "x", "color": display.RED, "mew": 2}
    for passed, look in ((True, right), (False, wrong)):
        if chosen := [record for record in records if is_right(record) == passed]:
            places = [(r["prompt_tokens"] or 0) + (r["completion_tokens"] or 0) for r in chosen]
            heights = [rows.index(r["check"]) + (-0.15 if passed else 0.15) for r in chosen]
            axes.plot(places, heights, ls="", **look)
    low, high = (max(int(end), 1).bit_length() for end in axes.dataLim.intervalx)
    ticks = [2**power for power in range(low - 1, high + 1)]
    display.log_x(axes, ticks, [lengths_label([tick]) for tick in ticks])
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="tokens of the prompt and the reply", ylim=(len(rows) - 0.5, -0.5))
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return drawn


def show(lab: Lab, audit: Audit) -> None:
    """Show the checks and every request, and keep them for the report."""
    lab.table("checks", "Checks", table(audit))
    lab.figure("replies", "Replies by check and length", figure(audit))
    lab.table("requests", "Every request", listing(audit), folded=True)


def conclude(audit: Audit) -> Conclusion:
    """Give the verdict, and store each finding's request. The facts are the command's JSON."""
    lines, findings, notes = [], [], list(audit.notes)
    for finding in audit.findings:
        lines.append(finding.line)
        findings.append({"check": finding.check, "message": finding.line, "request": None})
        if finding.rounds:
            findings[-1]["request"] = path = str(replay.save(audit.lab, finding))
            lines.append(say(TEXT["replay"], path=path))
    if findings:
        lines.insert(0, say(TEXT["fails"], count=len(findings)))
    else:
        longest = max(record["prompt_tokens"] or 1 for record in audit.asker.records.values())
        lines = [say(TEXT["passes"], made=len(audit.made), longest=longest), say(TEXT["unseen"])]
        notes += idle_indexer(audit.lab.profile, longest)
    skipped = [say(TEXT["skipped"], check=check, why=why) for check, why in audit.skipped]
    statuses, facts = _statuses(audit), {"findings": findings}
    facts["skipped"] = [{"check": check, "message": why} for check, why in audit.skipped]
    facts["checks"] = [{"check": check, "status": status} for check, status in statuses.items()]
    whole = set(statuses.values()) == {"passed"}
    badge = {"name": "audit", "status": "failed" if findings else "passed" if whole else "mixed"}
    return Conclusion(lines, skipped + notes, not findings, [badge], facts=facts)


def _paired(first: list[Any], second: list[Any]) -> Iterator[Json]:
    old, new = (
        next((r["statuses"] for r in records if r["kind"] == "audit_checks"), Json())
        for records in (first, second)
    )
    for check in (check for check in old if check in new):
        if (pair := (old[check], new[check])) != ("skipped", "skipped"):
            verdict = stats.SAME if pair[0] == pair[1] else stats.TURNS.get(pair, stats.UNLIKE)
            yield row_of(f"audit, {check}", pair, verdict)


Experiment(
    "06b",
    "audit",
    "Audit",
    switch="audit.enabled",
    place=5,
    asks=("audit", "audit_steps"),
    paired=_paired,
).register()
