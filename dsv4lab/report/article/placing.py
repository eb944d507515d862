"""Turns what an author wrote between {{ and }} into Markdown."""

import re
from dataclasses import dataclass, field
from typing import Any

from dsv4lab import display
from dsv4lab.base.language import translate
from dsv4lab.conclusion import fill, percent, say
from dsv4lab.errors import BadInput, suggest
from dsv4lab.report import exhibits, pages
from dsv4lab.report.article import selection
from dsv4lab.report.article.escaping import escaped, fenced
from dsv4lab.report.article.names import Item, Source
from dsv4lab.report.article.sentence_values import Share
from dsv4lab.report.views import FailureView

PLACED = re.compile(
    r"""(?P<path>[^\[|]+?) \s*                                         # run.stage.name
        (?: \[(?P<where>[^\]]*)\] \s* (?:\.(?P<columns>[^|]+?))? )? \s*  # [depth=0].seconds
        (?: \|(?P<extra>.*) )?                                         # | a caption or a format""",
    re.DOTALL | re.VERBOSE,
)
NUMBER_FORMAT = re.compile(r"\+?,?(\.\d)?[fg%d]?")


@dataclass
class Placer:
    """Places the names of one article, numbers its figures and tables, and keeps its pictures."""

    sources: dict[str, Source]  # by the short name that the article gives each run
    language: str
    images: dict[str, bytes] = field(default_factory=dict)
    num_figures: int = 0
    num_tables: int = 0
    first_table: dict[str, int] = field(
        default_factory=dict
    )  # its number, by where it was measured

    def text(self, words: Any) -> str:
        """A sentence or a phrase in the article's language."""
        return translate(self.language, words)

    def place(self, written: str, alone: bool, raw: bool = False) -> str:
        """The Markdown for {{ written }}. It may be a block if `alone` on its line.

        With `raw` it is plain text, to stand in code.
        """
        parts = PLACED.fullmatch(written.strip().replace("\\|", "|").replace("｜", "|"))
        if not parts:
            raise BadInput("Write it as {{ run.stage.name }}.")
        alias, item, named_columns = self._find(parts["path"])
        if item.stage and item.stage["stale"]:
            self.sources[alias].stale_stages.add(item.stage["title"])
        if item.kind == "table":
            item = selection.narrowed(item, parts["where"], parts["columns"] or named_columns)
        elif parts["where"] is not None:
            raise BadInput("Only a table has rows to choose from.")

        extra = (parts["extra"] or "").strip()
        is_inline = item.kind == "value" or (
            item.kind == "sentences" and not (alone and item.apart)
        )
        if is_inline:
            words = self.words(item, extra)
            return " ".join(words.replace("`", "'").split()) if raw else escaped(words)
        if raw or not alone:
            raise BadInput(f"This is a {item.kind}, and needs a line of its own, outside code.")
        return self._block(alias, item, extra)

    def words(self, item: Item, number_format: str = "") -> str:
        """A value or sentences as plain text."""
        value = item.content
        if number_format:
            if not (isinstance(value, int | float) and NUMBER_FORMAT.fullmatch(number_format)):
                raise BadInput(
                    f"After | a number takes a format such as .1f or .0%, not '{number_format}'."
                )
            return fill(f"{{value:{number_format.replace('d', '.0f')}}}", {"value": value})
        if item.kind == "sentences":
            space = "" if self.language == "zh" else " "
            return space.join(map(self.text, value))
        if isinstance(value, dict):
            return self.text(value)
        return percent(value) if isinstance(value, Share) else display.cell_text("", value)

    def _find(self, path: str) -> tuple[str, Item, str]:
        """The run's short name, the item, and any columns that follow a table's name."""
        alias, _, name = path.partition(".")
        source = self.sources.get(alias)
        if not source:
            hint = suggest(alias, self.sources) or f" It has: {', '.join(self.sources) or 'none'}."
            raise BadInput(f"The article's `runs` has no '{alias}'.{hint}")
        if name in source.items:
            return alias, source.items[name], ""
        for known, item in source.items.items():
            if item.kind == "table" and name.startswith(f"{known}."):
                return alias, item, name.removeprefix(f"{known}.")
        hint = suggest(path, (f"{alias}.{known}" for known in source.items), cutoff=0)
        raise BadInput(
            f"There is no such name.{hint} `dsv4lab names {source.run.name}` lists them."
        )

    def _block(self, alias: str, item: Item, own_title: str) -> str:
        if item.kind in ("list", "sentences"):
            return self._list(item)
        if item.kind == "text":
            return fenced(item.content["text"])
        if item.kind == "failures":
            parts = [self._failure(self.sources[alias], failure) for failure in item.content]
            return "\n\n".join(parts) or self.text(say("No unplanned failure was recorded."))
        title = own_title or self.text(item.content["title"])
        if item.kind == "table":
            return self._table(self.sources[alias], item, title)
        return self._figure(alias, item, title)

    def _list(self, item: Item) -> str:
        lines = [escaped(self.text(line)) for line in item.content]
        if len(lines) > 1:
            lines = [f"- {line}" for line in lines]
        listed = "\n".join(lines)
        return f"{self.text(item.note)}\n\n{listed}" if item.note else listed

    def _figure(self, alias: str, item: Item, title: str) -> str:
        assert item.stage
        run = self.sources[alias].run
        stage = item.stage["name"]
        figure = item.content
        images = exhibits.images(run, stage, figure, self.language)
        images = images or exhibits.images(run, stage, figure, "en")
        stem = re.sub(r"[^\w-]", "-", f"{alias}-{stage}-{figure['file'].removeprefix('figure-')}")
        for kind, image in images.items():
            self.images[f"{stem}.{kind}"] = image
        self.num_figures += 1
        caption = self.text(say("Figure {number}. {title}", number=self.num_figures, title=title))
        return f"![{escaped(title)}](images/{stem}.png)\n\n**{escaped(caption)}**"

    def _table(self, source: Source, item: Item, title: str) -> str:
        self.num_tables += 1
        caption = self.text(say("Table {number}. {title}", number=self.num_tables, title=title))
        origin = self.text(item.stage["source"] if item.stage else source.summary["source"])
        first = self.first_table.setdefault(origin, self.num_tables)
        if first < self.num_tables:
            origin = self.text(say("Source: as for Table {number}.", number=first))

        names = item.content["columns"]
        lines = [_table_row([pages.heading(self.language, name) for name in names])]
        lines.append("|" + "---|" * len(names))
        for row in item.content["rows"]:
            lines.append(_table_row([pages.cell(self.language, n, row.get(n)) for n in names]))
        return "\n\n".join([f"**{escaped(caption)}**", "\n".join(lines), f"*{escaped(origin)}*"])

    def _failure(self, source: Source, failure: FailureView) -> str:
        titles = {stage["name"]: stage["title"] for stage in source.summary["stages"]}
        stage = escaped(self.text(titles[failure["stage"]]))
        cause = escaped(self.text(failure["cause"]))
        what = escaped(self.text(failure["what"]))
        parts = [f"**{stage}** · {cause} {what}"]
        if failure["lines"]:
            parts.append(fenced("\n".join(failure["lines"])))
        if failure["fix"]:
            parts.append(escaped(self.text(say("Fix: {what}", what=failure["fix"]))))
        return "\n\n".join(parts)


def _table_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(escaped, cells))} |"
