"""A failed run as an issue for vLLM, with a script that shows the fault.

    bug_report.write(run, "report")                  # issue.md, repro.py, and what to attach
    bug_report.write([run, bisected, located], "report")

    symptom.py   what an experiment's reproducing.py tells of a failed stage
    general.py   the symptoms that any stage can have
    setting.py   the server: its versions, launch, patches and log
    issue.py     writes issue.md
    script.py    writes repro.py, from runner.py and the symptom's judge, through lifting.py

Nothing is started, and no server is asked.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dsv4lab import experiments, verdicts
from dsv4lab import profile as profiles
from dsv4lab.base import files
from dsv4lab.base.publishing import Scrubber
from dsv4lab.errors import BadInput
from dsv4lab.report import documents, published
from dsv4lab.report.bug_report import general, issue, script
from dsv4lab.report.bug_report.setting import Setting
from dsv4lab.report.bug_report.symptom import Cause, FailedStage, Symptom
from dsv4lab.report.choice import Choice
from dsv4lab.report.handed_on import Written, drafting
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.server import provenance

ISSUE = "issue.md"
SCRIPT = "repro.py"
ATTACHMENTS = (SCRIPT, issue.REQUEST, issue.PATCH, "server.log", "collect_env.txt")
NO_SCRIPT = "The run keeps no request that shows this fault, so there is no repro.py. Add your own."
KNOWN_FAILURE = "The cause is {kind}, which may be no bug. Try this before you post: {fix}"
Named = Run | str | Path


def write(runs: Named | Sequence[Named], out: str | Path, stage: str | None = None) -> Written:
    """Report the first run's first fault, or that of `stage`. Other runs add what is guilty."""
    named = [runs] if isinstance(runs, Run | str | Path) else runs
    found = [each if isinstance(each, Run) else Choice.stored().find(str(each)) for each in named]
    failed = [each for run in dict.fromkeys(found) for each in _failed_stages(run)]
    chosen, symptom = _first_symptom(failed, stage)
    settings = chosen.settings(symptom.record) if symptom.settings is None else symptom.settings
    setting = Setting(chosen.run, profiles.change(chosen.run.profile, settings), symptom.record)
    causes = [cause for each in failed for cause in _causes(each, chosen.run)]
    warnings = [*(cause.warning for cause in causes if cause.warning), *_left_out(failed, chosen)]

    if setting.failure and setting.failure["diagnosis"]["kind"] != "unknown":
        warnings.append(KNOWN_FAILURE.format_map(setting.failure["diagnosis"]))

    out = files.expand(out).absolute()
    scrub = _scrubber(chosen.run, setting)
    with drafting(out, "bug report") as draft:
        warnings += _write_script(symptom, setting, scrub, draft)
        _write_attachments(setting, scrub, draft)
        attached = [name for name in ATTACHMENTS if (draft / name).exists()]
        page = issue.text(symptom, setting, causes, attached, scrub)
        files.write(draft / ISSUE, page)
    if "TODO before you post" in page:
        warnings.append(
            f"The run does not know all that vLLM asks for. Fill in each TODO in {ISSUE}."
        )
    return Written(out, [ISSUE, *attached], warnings)


def _hooks(name: str) -> list[Any]:
    """The functions of this name in the experiments' reproducing.py."""
    return [getattr(part, name) for part in experiments.parts("reproducing") if hasattr(part, name)]


def _failed_stages(run: Run) -> list[FailedStage]:
    if published.is_study(run):
        raise BadInput(f"{run.name} was not measured here, so there is nothing to report.")
    states = run.read()["stages"]
    failed = []
    for name, state in states.items():
        stage = FailedStage(run, name, _records(run, name))
        has_failed = state["status"] == verdicts.FAILED and not state.get("bad_input")
        if has_failed or _causes(stage, run):
            failed.append(stage)
    if not states:  # as `server up` leaves it
        stage = FailedStage(run, "launch", _records(run, "launch"))
        failed += [stage] if any(general.symptoms(stage)) else []
    if not failed and any(state["status"] == "interrupted" for state in states.values()):
        raise BadInput(f"The run {run.name} was interrupted before it had a verdict. Finish it.")
    if not failed:
        listed = ", ".join(f"{name} {state['status']}" for name, state in states.items())
        raise BadInput(
            f"The run {run.name} found nothing wrong with a server: {listed or 'it is empty'}."
        )
    return failed


def _records(run: Run, stage: str) -> list[Any]:
    records = [r for r in run.records.last_attempts(stage=stage) if not r.get("planned")]
    for narrow in _hooks("at_fault"):
        records = narrow(FailedStage(run, stage, records))
    return records


def _first_symptom(failed: list[FailedStage], name: str | None) -> tuple[FailedStage, Symptom]:
    """The first that a script can show. Or else the first that it cannot, or the conclusion."""
    stages = [each for each in failed if name in (None, each.name)]
    if not stages:
        raise BadInput(
            f"The stage {name} did not fail. These did: {', '.join(each.name for each in failed)}."
        )
    unshown = None
    for stage in stages:
        for find in [*_hooks("symptoms"), general.symptoms]:
            for symptom in find(stage):
                if symptom.judge and not symptom.options.get("blind"):
                    return stage, symptom
                unshown = unshown or (stage, symptom)
    return unshown or _in_words(stages)


def _in_words(stages: list[FailedStage]) -> tuple[FailedStage, Symptom]:
    """A fault with no request to show it. The conclusion says what it is."""
    for stage in stages:
        asked = [record for record in stage.records if "outcome" in record]
        if asked:
            what = experiments.every(stage.name)[stage.name].title.lower()
            lost = [failure for failure in stage.of("failure") if failure["log"]]
            record = (lost or asked)[-1]
            return stage, Symptom(f"a check fails ({what})", "It passes.", _why(stage), record)
    raise BadInput(
        f"The stage {stages[0].name} failed before vLLM was started or asked, so vLLM's "
        f"maintainers cannot help with it. {_why(stages[0])}"
    )


def _why(stage: FailedStage) -> str:
    state = stage.run.read()["stages"][stage.name]
    conclusion = None if state.get("stale") else Results(stage.run, stage.name).read()["conclusion"]
    if not conclusion:
        return state.get("reason") or ""
    return "\n".join(line["text"] for line in conclusion["lines"])


def _causes(stage: FailedStage, reported: Run) -> list[Cause]:
    causes: list[Cause] = [cause for find in _hooks("causes") for cause in find(stage)]
    if causes and stage.run != reported:
        differing = profiles.differences(reported.profile, stage.run.profile)
        keys = [key for key in differing if _is_of_the_server(key)]
        for cause in causes:
            if keys:
                cause.details += f"\nThat was on a server with other values of {', '.join(keys)}."
            cause.details += f"\n{provenance.source(stage.run, stage.name)}"
    return causes


def _is_of_the_server(key: str) -> bool:
    return key.startswith(("model.", "engine.", "patches.")) and profiles.can_change_a_result(key)


def _left_out(failed: list[FailedStage], chosen: FailedStage) -> Iterator[str]:
    for stage in failed:
        if stage is not chosen and not _causes(stage, stage.run):
            yield (
                f"An issue is of one fault, so the stage {stage.name} of {stage.run.name} is left "
                f"out. To report that one, name its run first, and pass --stage {stage.name}."
            )


def _scrubber(run: Run, setting: Setting) -> Scrubber:
    scrub = documents.scrubber(run)
    if url := setting.profile.engine.url:  # an error may quote the user's own address
        scrub.secrets = [*scrub.secrets, url]
    return scrub


def _write_script(symptom: Symptom, setting: Setting, scrub: Scrubber, draft: Path) -> list[str]:
    if not symptom.judge:
        return [NO_SCRIPT]
    if setting.shows_speculation:
        symptom.options["needs_speculation"] = True
    plan = script.plan_of(symptom, setting.served_name, setting.profile.requests.timeout_s)
    scrubbed = scrub.data(plan)
    files.write(draft / SCRIPT, script.text(scrubbed, symptom.judge))
    body = issue.single_request(symptom, setting.served_name)
    if body and issue.is_long(body):
        files.write_json(draft / issue.REQUEST, scrub.data(body))
    if scrubbed["requests"] == plan["requests"]:
        return []
    return [
        f"A name or a secret was taken out of a request. Check that {SCRIPT} still exits with 1."
    ]


def _write_attachments(setting: Setting, scrub: Scrubber, draft: Path) -> None:
    if setting.patched:  # it is only scanned, since a change would change the results
        files.write(draft / issue.PATCH, "".join(file["diff"] for file in setting.patched))
    for name, text in {
        "server.log": setting.log(),
        "collect_env.txt": setting.collect_env(),
    }.items():
        if text:
            files.write(draft / name, scrub(text).rstrip() + "\n")
