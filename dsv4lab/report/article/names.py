"""What an article can place from a run, by name, and each as Markdown."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.base.language import translate
from dsv4lab.conclusion import fill, percent, say, tokens_label
from dsv4lab.errors import BadInput, suggest
from dsv4lab.frames import columns
from dsv4lab.report import exhibits, pages, summary
from dsv4lab.report.choice import Title
from dsv4lab.runs import Run
from dsv4lab.verdicts import PASSED

MAX_ROWS = 200
PLACED = re.compile(
    ""
    "(?P<path>[^\\[|]+?)\\s*(?:\\[(?P<where>[^\\]]*)\\]\\s*(?:\\.(?P<columns>[^|]+?))?)?\\s*(?:\\|(?P<extra>.*))?",
    re.DOTALL,
)
BETWEEN_TESTS = re.compile("[,，](?=[^,，]*=)")
NUMBER_FORMAT = re.compile(r"\+?,?(\.\d)?[fg%d]?")
MARKUP = re.compile(r"[\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")


class Item(NamedTuple):
    kind: str  # value, sentences, list, figure, table, text or failures
    content: Any
    stage: Json | None = None
    apart: bool = False  # on a line of their own, its sentences are a list
    note: str | None = None


def escaped(text: str) -> str:
    """Text on one line, in which nothing is Markdown or HTML."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


@dataclass
class Source:
    """One run of an article."""

    run: Run
    title: Title | None = None
    earlier: set[str] = field(default_factory=set)  # placed stages whose last attempt failed

    @cached_property
    def told(self) -> Json:
        return summary.of(self.run, self.title)

    @property
    def origin(self) -> list[Any]:
        """The sentences that say where its figures are from."""
        return [self.told["source"], *filter(None, [self.told["caveat"]])]

    @cached_property
    def items(self) -> dict[str, Item]:
        """Everything that has a name, without the run's own name before it."""
        told, found = self.told, dict[str, Item]()
        for stage in (stage for stage in told["stages"] if stage["ran"]):
            found |= {f"{stage['name']}{name}": item for name, item in self._of(stage).items()}
        found |= {row["what"]["text"]: Item("value", row["value"]) for row in told["facts"]}
        for name in filter(told.get, ("title", "status", "about")):
            found[name] = Item("sentences", [told[name]])
        found["source"] = Item("sentences", self.origin)
        found |= {f"notes.{topic}": Item("list", lines) for topic, lines in told["notes"].items()}
        is_a_list = not (told["stopped"] or told["unjudged"])
        found["finding"] = Item("sentences", told["finding"], apart=is_a_list)
        found["facts"] = Item("table", {"title": "What was run", "rows": told["facts"]})
        if not told["published"]:
            found["command"] = Item("text", {"text": told["command"]})
            found["failures"] = Item("failures", told["failures"])
        if told["bottlenecks"]:
            caveat = "Nothing was profiled. Going by the settings, these are likely to be slow:"
            found["bottlenecks"] = Item("list", told["bottlenecks"], note=caveat)
        return found

    def _of(self, stage: Json) -> dict[str, Item]:
        conclusion, found = stage["conclusion"] or {"lines": [], "warnings": []}, {}
        values: dict[str, list[Item]] = {}
        for line in conclusion["lines"]:
            for name, value in _values(line):
                values.setdefault(name, []).append(Item("value", value, stage, note=line["text"]))
        for name, (first, *others) in values.items():
            if all(other.content == first.content for other in others):  # or it would mislead
                found[f".{name}"] = first
        for each in self.run.scrubber().data(exhibits.of(self.run, stage)):
            item = Item(each["kind"].replace("trials", "table"), each, stage)
            short = f".{each['file'].partition('-')[2]}"
            if short in found and found[short].kind == "value":
                del found[short]  # the exhibit takes the name, and keeps its place among the others
            found[f".{each['file']}" if short in found else short] = item
        lines = conclusion["lines"]
        if stage["status"] != PASSED and not self.told["published"]:
            lines = [*(line for line in stage["finding"] if line not in lines), *lines]
        for warning in conclusion["warnings"]:
            lines = [*lines, {code: f"⚠ {translate(code, warning)}" for code in pages.PAGES}]
        if lines:
            found[""] = Item("list", lines, stage)
        if stage["finding"]:
            found[".finding"] = Item("sentences", stage["finding"], stage)
        return found


class Share(float):
    """A number that is shown in percent."""


def _values(sentence: Json) -> Iterator[tuple[str, Any]]:
    """The names and values in a stored sentence, and in those that it is made of."""
    for name, value in sentence["values"].items():
        if isinstance(value, dict):
            yield from _values(value)
        else:
            is_share = re.search(rf"\{{{re.escape(name)}:[^}}]*%\}}", sentence["template"])
            yield name, Share(value) if is_share and isinstance(value, int | float) else value


@dataclass
class Placer:
    """Turns names into Markdown, and keeps the pictures that they need."""

    sources: dict[str, Source]
    code: str
    images: dict[str, bytes] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of figures, and of tables
    origins: dict[str, int] = field(default_factory=dict)  # the first table from each source

    def text(self, said: Any) -> str:
        """A sentence or a phrase in the article's language."""
        return translate(self.code, said)

    def place(self, text: str, alone: bool, raw: bool = False) -> str:
        """What stands for {{ text }}. `alone` on its line it may be a block. `raw` is for code."""
        if not (asked := PLACED.fullmatch(text.strip().replace("\\|", "|").replace("｜", "|"))):
            raise BadInput("Write it as {{ run.stage.name }}.")
        alias, source, item, rest = self._find(asked["path"])
        if item.stage and item.stage.get("stale"):
            source.earlier.add(item.stage["title"])
        wanted, extra = asked["columns"] or rest, (asked["extra"] or "").strip()
        if item.kind == "table":
            item = self._narrowed(item, asked["where"], wanted)
        elif asked["where"] is not None:
            raise BadInput("Only a table has rows to choose from.")
        if item.kind == "value" or (item.kind == "sentences" and not (alone and item.apart)):
            words = self.words(item, extra)
            return " ".join(words.replace("`", "'").split()) if raw else escaped(words)
        if raw or not alone:
            raise BadInput(f"This is a {item.kind}, and needs a line of its own, outside code.")
        return self._block(alias, source, item, extra)

    def _find(self, path: str) -> tuple[str, Source, Item, str]:
        alias, _, name = path.partition(".")
        if not (source := self.sources.get(alias)):
            hint = suggest(alias, self.sources) or f" It has: {', '.join(self.sources) or 'none'}."
            raise BadInput(f"The article's `runs` has no '{alias}'.{hint}")
        if name in source.items:
            return alias, source, source.items[name], ""
        for known, item in source.items.items():
            if item.kind == "table" and name.startswith(f"{known}."):
                return alias, source, item, name[len(known) + 1 :]
        hint = suggest(path, (f"{alias}.{known}" for known in source.items), cutoff=0)
        listed = f"`dsv4lab names {source.run.name}` lists them."
        raise BadInput(f"There is no such name.{hint} {listed}")

    def _narrowed(self, item: Item, where: str | None, wanted: str) -> Item:
        """The rows and columns that were asked for. One cell is a value."""
        rows, known = item.content["rows"], columns(item.content["rows"])
        tests = [test.partition("=") for test in BETWEEN_TESTS.split(where)] if where else []
        names = [name.strip() for name in re.split("[,，]", wanted)] if wanted else known
        for name in (*names, *(test[0].strip() for test in tests)):
            if name not in known:
                hint = suggest(name, known) or f" It has: {', '.join(known)}."
                raise BadInput(f"The table has no column '{name}'.{hint}")
        for name, value in ((test[0].strip(), test[2].strip().strip("'\"")) for test in tests):
            held = [_spellings(name, row.get(name)) for row in rows]
            if not (rows := [row for row, own in zip(rows, held, strict=True) if value in own]):
                hint = f" It has: {', '.join(list(dict.fromkeys(own[0] for own in held))[:12])}."
                raise BadInput(f"No row has {name}={value}.{hint}")
        if wanted and len(rows) == len(names) == 1:
            return Item("value", _cell(names[0], rows[0].get(names[0])))
        if (count := len(rows)) > MAX_ROWS:
            raise BadInput(f"{count:,} rows is over the limit of {MAX_ROWS}. Choose some with [].")
        if not wanted:
            names = [name for name in names if any(row.get(name) not in (None, "") for row in rows)]
        return item._replace(content=item.content | {"rows": rows, "columns": names})

    def words(self, item: Item, spec: str = "") -> str:
        value = item.content
        if spec:
            if not (isinstance(value, int | float) and NUMBER_FORMAT.fullmatch(spec)):
                raise BadInput(f"After | a number takes a format such as .1f or .0%, not '{spec}'.")
            return fill(f"{{value:{spec.replace('d', '.0f')}}}", {"value": value})
        if item.kind == "sentences":
            return ("" if self.code == "zh" else " ").join(self.text(s) for s in value)
        if isinstance(value, dict):
            return self.text(value)
        return percent(value) if isinstance(value, Share) else display.cell_text("", value)

    def _block(self, alias: str, source: Source, item: Item, title: str) -> str:
        content = item.content
        if item.kind in ("list", "sentences"):
            lines = [escaped(self.text(line)) for line in content]
            listed = "\n".join(f"- {line}" for line in lines) if lines[1:] else "".join(lines)
            return f"{self.text(item.note)}\n\n{listed}" if item.note else listed
        if item.kind == "failures":
            parts = [self._failure(source, failure) for failure in content]
            return "\n\n".join(parts) or self.text(say("No unplanned failure was recorded."))
        if item.kind == "text":
            return fenced(content["text"])
        number = self.counts[item.kind] = self.counts.get(item.kind, 0) + 1
        title = title or self.text(content["title"])
        text = "Figure {number}. {title}" if item.kind == "figure" else "Table {number}. {title}"
        caption = self.text(say(text, number=number, title=title))
        if item.kind == "table":
            origin = self.text((item.stage or source.told)["source"])
            if (first := self.origins.setdefault(origin, number)) < number:
                origin = self.text(say("Source: as for Table {number}.", number=first))
            return f"**{escaped(caption)}**\n\n{self._table(content)}\n\n*{escaped(origin)}*"
        assert item.stage
        stem = re.sub(r"[^\w-]", "-", f"{alias}-{item.stage['name']}-{content['file'][7:]}")
        drawn = partial(exhibits.images, source.run, item.stage["name"], content)
        for kind, image in (drawn(self.code) or drawn("en")).items():
            self.images[f"{stem}.{kind}"] = image
        return f"![{escaped(title)}](images/{stem}.png)\n\n**{escaped(caption)}**"

    def _table(self, table: Json) -> str:
        names = table["columns"]
        rows = [[pages.heading(self.code, name) for name in names]]
        rows += [[pages.cell(self.code, n, row.get(n)) for n in names] for row in table["rows"]]
        head, *body = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
        return "\n".join([head, f"|{'---|' * len(names)}", *body])

    def _failure(self, source: Source, failure: Json) -> str:
        stage = next(s["title"] for s in source.told["stages"] if s["name"] == failure["stage"])
        said = [self.text(each) for each in (stage, failure["cause"], failure["what"])]
        parts = ["**{}** · {} {}".format(*map(escaped, said))]
        parts += [fenced("\n".join(failure["lines"]))] if failure["lines"] else []
        if failure["fix"]:
            parts.append(escaped(self.text(say("Fix: {what}", what=failure["fix"]))))
        return "\n\n".join(parts)


def _cell(column: str, value: Any) -> Any:
    """One cell as a value: a number, or its words in each language."""
    if value is None:
        raise BadInput("That cell is empty.")
    if type(value) in (int, float):
        return Share(value) if column in display.SHARES else value
    return {code: pages.cell(code, column, value) for code in pages.PAGES}


def _spellings(column: str, value: Any) -> list[str]:
    """The ways to write a cell's value between [ and ]."""
    value = display.plain(value)
    found = [str(value), display.cell_text(column, value), str(value).lower()]
    if type(value) in (int, float):
        found += [f"{value:g}", *([tokens_label(value)] if type(value) is int else [])]
    return found
