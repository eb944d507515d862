"""A stage's tables, figures and trials, with their content, as the report shows them."""

from typing import Any, cast

from dsv4lab import experiments
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, clip, say
from dsv4lab.frames import columns
from dsv4lab.report import presentation, published, redrawn, summary
from dsv4lab.report.views import Exhibit, StageView
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results, stored_rows

CHECKS = "table-stage_checks"
CHECK_COLUMNS = ("verdict", "planned", "judged", "reason")
REQUEST_COLUMNS = ("kind", "target_tokens", "case", "outcome", "seconds", "ttft_s", "error")
MAX_ANSWER_CHARS = 200


def table(name: str, title: Sentence, rows: list[Json]) -> Exhibit:
    """A table that the report makes itself."""
    file = f"table-{name}"
    return Exhibit(kind="table", file=file, title=title.to_json(), rows=stored_rows(rows))


def of(run: Run, stage: StageView) -> list[Exhibit]:
    """A stage's exhibits. One that did not end shows its stored requests first."""
    exhibits = intact(Results(run, stage["name"]), stage["exhibits"])
    if stage["leads"] is not None:
        for exhibit in exhibits:
            if exhibit["kind"] in ("table", "text"):
                exhibit["folded"] = exhibit["file"] not in stage["leads"]
    if stage["stale"] or stage["damaged"] or not stage["conclusion"]:
        return _from_records(run, stage["name"]) + exhibits
    if stage["concluded"] and not published.is_study(run):
        return exhibits + checks(stage["conclusion"])
    return exhibits


def intact(results: Results, listed: list[Exhibit]) -> list[Exhibit]:
    """The listed exhibits with their content, less those whose files are damaged."""
    return cast(list[Exhibit], results.intact(cast(Any, listed)))


def checks(conclusion: Json) -> list[Exhibit]:
    """The table of the checks that decided a stage's verdict. An older run has none."""
    rows = [
        {"check": check["name"], **{name: check[name] for name in CHECK_COLUMNS}}
        for check in conclusion["checks"]
    ]
    if not rows:
        return []
    title = say("The checks behind the verdict").to_json()
    return [
        Exhibit(kind="table", file=CHECKS, title=title, rows=rows, folded=True, badged="verdict")
    ]


def _from_records(run: Run, stage: str) -> list[Exhibit]:
    """A stage's stored requests: each kind as its experiment shows it, and then all others."""
    helper_kinds = experiments.helper_kinds()
    records = [r for r in run.records.last_attempts(stage=stage) if r["kind"] not in helper_kinds]
    exhibits = []
    for requests in presentation.request_kinds():
        if of_this_kind := [r for r in records if r["kind"] == requests.kind]:
            exhibits.append(requests.exhibit(of_this_kind))
        records = [r for r in records if r["kind"] != requests.kind]
    exhibits = [exhibit for exhibit in exhibits if exhibit["rows"]]

    if others := [record for record in records if "outcome" in record]:
        plain = table("stored", say("Requests that were stored"), _request_rows(others))
        plain["folded"] = bool(exhibits)
        exhibits.append(plain)
    for exhibit in exhibits:
        exhibit["from_records"] = True
    return exhibits


def _request_rows(records: list[Any]) -> list[Json]:
    names = [name for name in REQUEST_COLUMNS if any(r.get(name) is not None for r in records)]
    rows = []
    for record in records:
        row = {name: record.get(name) for name in names}
        row["answer"] = clip(record.get("answer") or "", MAX_ANSWER_CHARS)
        rows.append(row)
    return rows


def beside(run: Run, stage: StageView, studies: list[str]) -> list[Exhibit]:
    """A published figure to show beside the run's own, never without how the two differ.

    `studies` are the names of the published runs that the site has.
    """
    name = stage["name"]
    pair = presentation.of(name).beside
    if not pair or published.is_study(run) or stage["damaged"]:
        return []
    study = published.run_name(pair.study)
    file = f"figure-{pair.figure}"
    if study not in studies or all(exhibit["file"] != file for exhibit in stage["exhibits"]):
        return []
    our_facts = summary.facts(run, [name], only=name)
    their_facts = summary.facts(published.run(pair.study), [])
    rows = [
        {"what": ours["what"], "measured": ours["value"], "published": theirs["value"]}
        for ours, theirs in zip(our_facts, their_facts, strict=False)
    ]
    contrast = table("contrast", say("Beside the published study"), rows)
    contrast["folded"] = True
    contrast["pair"] = {"measured": f"{name}/{file}", "published": f"../{study}/{name}/{file}"}
    return [contrast]


def laid_out(run: Run, stage: str, exhibit: Exhibit) -> Exhibit:
    """An exhibit ready for a page: a table with its columns, or trials with their matrices."""
    ready = exhibit.copy()
    if exhibit["kind"] == "trials":
        matrices = next(each.matrices for each in presentation.request_kinds() if each.matrices)
        ready["matrices"] = matrices(run, stage, exhibit)
    else:
        ready["columns"] = columns(exhibit.get("rows", ()))
    return ready


def images(run: Run, stage: str, figure: Exhibit, language: str) -> dict[str, bytes]:
    """A figure's PNG and SVG, by suffix. Empty if it cannot be had in this language."""
    results = Results(run, stage)
    entry: Any = figure
    infix = "" if language == "en" else f"{language}."
    if language == "zh" and not results.path(entry, "zh.svg").is_file():
        return redrawn.in_chinese(results, figure["file"])
    return {kind: results.path(entry, infix + kind).read_bytes() for kind in ("png", "svg")}
