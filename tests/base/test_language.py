"""Every sentence that can reach the report has its Chinese."""

import ast
import json
import re
from string import Formatter

from helpers import ROOT

from dsv4lab import experiments
from dsv4lab.base import language
from dsv4lab.client import form
from dsv4lab.conclusion import say
from dsv4lab.experiments import audit, canary, fast_kernels, gemms, stats, tuning
from dsv4lab.experiments.sweep import analysis
from dsv4lab.report import summary
from dsv4lab.tools import traces
from dsv4lab.tools.diagnosis import KINDS

SHOWN = ("table", "trials", "text", "figure")
NEVER_IN_THE_REPORT = (
    "primer.py",
    "design.py",
    "site.py",
    "widgets.py",
    "template.ipynb",
    "00_start_here.ipynb",
    "11_report.ipynb",
)


def texts(node):
    if isinstance(node, ast.IfExp):
        return texts(node.body) + texts(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def assigned(node):
    """The names that a statement sets, with their values."""
    if not isinstance(node, ast.Assign):
        return []
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(map(ast.unparse, target.elts), value.elts, strict=False))
    return [(ast.unparse(target), value)]


def templates():
    found = {stage.title for stage in experiments.every().values()}
    found |= {part["suspicion"] for part in canary.PARTS.values()}
    found |= {kind["about"] for kind in canary.probes.KINDS.values()}
    found |= {*canary.TEXT.values(), *analysis.TEXT.values(), *audit.TEXT.values()}
    found |= {*tuning.TEXT.values(), *gemms.TEXT.values(), *traces.TEXT.values()}
    found |= {*traces.Rules().advice.values(), gemms.WITH, gemms.WITHOUT}
    found |= {*fast_kernels.STATUSES.values(), *fast_kernels.WARNINGS.values(), "Kernels"}
    found |= {
        form.EMPTY,
        form.UNFINISHED,
        form.DEBRIS,
        form.LOOP,
        form.ECHO,
        form.STRAY,
        *form.LEAKS,
        audit.probes.FOREIGN,
    }
    found |= {stats.WORSE, stats.BETTER, stats.CHANGED, stats.UNLIKE, "truncated", "garbled"}
    found |= {section[key] for section in summary.OUTLINE["sections"] for key in ("title", "hint")}
    found |= {
        text for kind in KINDS.values() for text in (kind.cause, *(s for _, s in kind.sentences))
    }
    for path in (*ROOT.glob("dsv4lab/**/*.py"), *ROOT.glob("notebooks/*.ipynb")):
        source = path.read_text()
        if path.suffix == ".ipynb":
            cells = json.loads(source)["cells"]
            source = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code")
        if path.name in NEVER_IN_THE_REPORT or path.parent.name == "catalogue":
            continue
        for node in ast.walk(ast.parse(source)):
            called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
            if called == "say" or (called in SHOWN and len(node.args) > 2):
                found.update(texts(node.args[called != "say"]))
            for name, value in assigned(node) if "say(" in source else ():
                if name in ("text", "said", "what", "gain", "fix", "caveat"):
                    found.update(texts(value))
    for page in ROOT.glob("dsv4lab/report/templates/*.html"):
        found.update(text for _, text in re.findall(r"""\bt\((["'])(.+?)\1\)""", page.read_text()))
    return found - {"", "{text}"}


def test_every_template_is_translated_with_the_same_values():
    def holes(template):
        return {part[1:] for part in Formatter().parse(template) if part[1]}

    assert sorted(templates() - language.chinese().keys()) == []
    for english, chinese in language.chinese().items():
        assert holes(english) == holes(chinese), english


def test_a_stored_sentence_is_rendered_in_either_language_and_its_values_stay_text():
    stored = say("{arm}: {line}", arm="{x.y}", line=say("Nothing is overridden.")).to_json()
    assert language.translate("en", stored) == "{x.y}: Nothing is overridden."
    assert language.translate("zh", stored) == "{x.y}：未覆盖任何配置。"
