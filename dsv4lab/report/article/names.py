"""What an article can place from a run, by name. docs/article.md lists the names."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from dsv4lab.base.language import LANGUAGES, translate
from dsv4lab.conclusion import say
from dsv4lab.report import exhibits, summary
from dsv4lab.report.article import sentence_values
from dsv4lab.report.views import Exhibit, RunSummary, StageView, Title
from dsv4lab.runs import Run
from dsv4lab.verdicts import PASSED


class Item(NamedTuple):
    """What a name stands for. A value and sentences can stand inside a line of prose."""

    kind: Literal["value", "sentences", "list", "figure", "table", "text", "failures"]
    content: Any
    stage: StageView | None = None
    apart: bool = False  # on a line of their own, its sentences are a list
    note: str | None = None  # a value's sentence, or the words that lead into a list


@dataclass
class Source:
    """One run of an article."""

    run: Run
    title: Title | None = None
    # The titles of the placed stages whose results are from an earlier attempt.
    stale_stages: set[str] = field(default_factory=set)

    @cached_property
    def summary(self) -> RunSummary:
        return summary.of(self.run, self.title)

    @property
    def origin(self) -> list[Any]:
        """The sentences that say where its figures are from."""
        caveat = self.summary["caveat"]
        return [self.summary["source"], caveat] if caveat else [self.summary["source"]]

    @cached_property
    def items(self) -> dict[str, Item]:
        """Everything that has a name, without the run's own name before it."""
        items = {}
        for stage in self.summary["stages"]:
            if stage["ran"]:
                items.update(self._of_stage(stage))
        return items | self._of_run()

    def _of_run(self) -> dict[str, Item]:
        run = self.summary
        items = {row["what"]["text"]: Item("value", row["value"]) for row in run["facts"]}
        items["title"] = Item("sentences", [run["title"]])
        items["status"] = Item("sentences", [run["status"]])
        if run["about"]:
            items["about"] = Item("sentences", [run["about"]])
        items["source"] = Item("sentences", self.origin)
        for topic, lines in run["notes"].items():
            items[f"notes.{topic}"] = Item("list", lines)
        is_a_list = not (run["stopped"] or run["unjudged"])
        items["finding"] = Item("sentences", run["finding"], apart=is_a_list)
        items["facts"] = Item("table", {"title": say("What was run"), "rows": run["facts"]})
        if not run["published"]:
            items["command"] = Item("text", {"text": run["command"]})
            items["failures"] = Item("failures", run["failures"])
        if run["bottlenecks"]:
            note = say("Nothing was profiled. Going by the settings, these are likely to be slow:")
            items["bottlenecks"] = Item("list", run["bottlenecks"], note=note)
        return items

    def _of_stage(self, stage: StageView) -> dict[str, Item]:
        """A stage's values, its exhibits, its conclusion and its finding."""
        prefix = stage["name"]
        conclusion = stage["conclusion"] or {"lines": [], "warnings": []}
        items = {}
        for name, (value, sentence) in sentence_values.by_name(conclusion["lines"]).items():
            items[f"{prefix}.{name}"] = Item("value", value, stage, note=sentence)

        scrubbed: list[Exhibit] = self.run.scrubber().data(exhibits.of(self.run, stage))
        for exhibit in scrubbed:
            name = f"{prefix}.{exhibit['file'].partition('-')[2]}"  # figure-heatmap is `heatmap`
            if name in items and items[name].kind == "value":
                del items[name]  # the exhibit takes the name, and keeps its place among the others
            elif name in items:
                name = f"{prefix}.{exhibit['file']}"
            kind = exhibit["kind"]
            items[name] = Item("table" if kind == "trials" else kind, exhibit, stage)

        lines = list(conclusion["lines"])
        if stage["status"] != PASSED and not self.summary["published"]:
            lines = [line for line in stage["finding"] if line not in lines] + lines
        for warning in conclusion["warnings"]:
            lines.append({language: f"⚠ {translate(language, warning)}" for language in LANGUAGES})
        if lines:
            items[prefix] = Item("list", lines, stage)
        if stage["finding"]:
            items[f"{prefix}.finding"] = Item("sentences", stage["finding"], stage)
        return items
