"""Every sentence that can reach the report has its Chinese, in a file that is there with it."""

import ast
import functools
import inspect
import io
import json
from collections import defaultdict
from pathlib import Path
from string import Formatter

from babel.messages.extract import extract
from helpers import ROOT

from dsv4lab import experiments
from dsv4lab.base import files, language
from dsv4lab.conclusion import say
from dsv4lab.tools.diagnosis import KINDS, kinds, named
from dsv4lab.tools.traces.rules import Rules

PACKAGE = ROOT / "dsv4lab"
EXPERIMENTS = PACKAGE / "experiments"
CORE = "the core"
ALWAYS_THERE = {"launch", "needle", "load", "prefill", "rates", "stats", "points", "preparation"}
NEVER_IN_THE_REPORT = (
    "experiments/primer/*",
    "experiments/sweep/design.py",
    "patches/catalogue/*",
    "report/site.py",
    "report/widgets/*",
    "notebooks/template.ipynb",
    "notebooks/00_start_here.ipynb",
    "notebooks/11_report.ipynb",
)
# Babel's keywords: for each function, which of its arguments is the sentence. The title is the
# second of lab.table("name", "Title", rows). With fewer arguments it is another function.
TITLE = dict.fromkeys((3, 4, 5), (2,))
KEYWORDS = {"say": (1,), "table": TITLE, "trials": TITLE, "text": TITLE, "figure": TITLE}
# In these files of data, each entry has a sentence under this key.
SENTENCES_IN_YAML = {
    "canary/parts.yaml": "suspicion",
    "canary/probes.yaml": "about",
    "locate/operators.yaml": "about",
}
# Words that records store as they are, and that the report shows or joins sentences with.
STORED_WORDS = {
    *("empty text", "a loop", "an echo of the prompt", "a stray script", "tool markup"),
    *("a special token", "broken characters", "an end inside its reasoning"),
    *("debris in place of words", "truncated", "garbled"),
    *("regression", "improvement", "changed", "not comparable"),
    *("{first} {second}", "{first}; {second}"),
}
STORED_BY_EXPERIMENTS = {"fast_kernels": {"Kernels"}, "gemms": {"no kernel"}}


def read_yaml(path):
    return files.data_beside(str(path), path.name) or {}


def part_of(path):
    """The optional experiment that a file belongs to, or else the core."""
    if path.suffix == ".ipynb":
        return part_of_stage(experiments.find(path.name))
    if not path.parent.is_relative_to(EXPERIMENTS) or path.parent == EXPERIMENTS:
        return CORE
    return part_of_folder(path.relative_to(EXPERIMENTS).parts[0])


def part_of_stage(stage):
    """A stage's folder is the one that defines its settings, or else has its name."""
    if stage.settings:
        return part_of(Path(inspect.getmodule(stage.settings[0]).__file__))
    return part_of_folder(stage.name)


def part_of_folder(name):
    is_optional = (EXPERIMENTS / name).is_dir() and name not in ALWAYS_THERE
    return name if is_optional else CORE


def code_of(path):
    if path.suffix == ".py":
        return path.read_text()
    cells = json.loads(path.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def extracted(method, source, keywords):
    messages = extract(method, io.BytesIO(source.encode()), keywords, options={"silent": "false"})
    return {text for _, text, _, _ in messages}


def sentences_in_code(source):
    """Babel gets each call by itself, since it overlooks one that is deep inside another."""
    sentences = set()
    if any(f"{name}(" in source for name in KEYWORDS):
        for node in ast.walk(ast.parse(source)):
            name = name_of(node.func) if isinstance(node, ast.Call) else ""
            if name in KEYWORDS:
                sentences |= extracted("python", ast.unparse(node), {name: KEYWORDS[name]})
    return sentences


def name_of(function):
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def sources():
    """The modules, and the notebooks but for those of experiments that have been removed."""
    yield from PACKAGE.rglob("*.py")
    for path in ROOT.glob("notebooks/*.ipynb"):
        is_of_a_stage = path.name[0].isdigit()
        if not is_of_a_stage or experiments.find(path.name).number != experiments.OWN:
            yield path


def sentences_in_data():
    """The sentences of the core that are data, and so stand in no call."""
    yield from STORED_WORDS
    yield from Rules().advice.values()
    for kind in KINDS.values():
        yield kind.cause
        yield from (kinds.HOLE.sub("{}", text) for _, text in kind.sentences)
    for remedy in kinds.REMEDIES:
        yield from (kinds.HOLE.sub("{}", text) for _, text in remedy.sentences)
    yield from (kinds.HOLE.sub("{}", text) for text in named.SENTENCES.values())


@functools.cache
def sentences_by_part():
    parts = defaultdict(set)
    for path in sources():
        if not any(map(path.match, NEVER_IN_THE_REPORT)):
            parts[part_of(path)] |= sentences_in_code(code_of(path))
    for page in PACKAGE.glob("report/**/*.html"):
        parts[CORE] |= extracted("jinja2.ext:babel_extract", page.read_text(), {"t": (1,)})
    for stage in experiments.every().values():
        parts[part_of_stage(stage)].add(stage.title)
    for name, key in SENTENCES_IN_YAML.items():
        for path in EXPERIMENTS.glob(name):
            parts[part_of(path)].update(entry[key] for entry in read_yaml(path).values())
    for folder, words in STORED_BY_EXPERIMENTS.items():
        if (EXPERIMENTS / folder).is_dir():
            parts[folder] |= words
    parts[CORE].update(sentences_in_data())
    return {part: sentences - {"{text}"} for part, sentences in parts.items()}


def test_each_sentence_has_its_chinese_in_its_own_folder_or_in_the_core():
    translated = defaultdict(set)
    for path in PACKAGE.rglob("zh.yaml"):
        translated[part_of(path)].update(read_yaml(path))
    lacking = [
        (part, sentence)
        for part, sentences in sentences_by_part().items()
        for sentence in sorted(sentences - translated[part] - translated[CORE])
    ]
    assert lacking == []


def test_sentences_are_found_in_code_notebooks_and_pages():
    code = 'say("A" " b", c=f(say("C"), trials));'
    code += 'lab.table("n", "Title", rows); load.table(levels, "x")'
    assert sentences_in_code(code) == {"A b", "C", "Title"}
    assert {"Launch command", "The flow"} <= sentences_by_part()[CORE]


def test_no_two_files_give_a_sentence_different_chinese():
    translations = defaultdict(set)
    for path in PACKAGE.rglob("zh.yaml"):
        for english, chinese in read_yaml(path).items():
            translations[english].add(chinese)
    assert {english: each for english, each in translations.items() if len(each) > 1} == {}


def test_the_chinese_has_the_same_values_as_the_english():
    def holes(template):
        return {part[1:] for part in Formatter().parse(template) if part[1]}

    for english, chinese in language.chinese().items():
        assert holes(english) == holes(chinese), english


def test_a_stored_sentence_is_rendered_in_either_language_and_its_values_stay_text():
    stored = say("{arm}: {line}", arm="{x.y}", line=say("Nothing is overridden.")).to_json()
    assert language.translate("en", stored) == "{x.y}: Nothing is overridden."
    assert language.translate("zh", stored) == "{x.y}：未覆盖任何配置。"
