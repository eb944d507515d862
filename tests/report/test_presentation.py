"""The report knows no experiment: each says how it is shown, and may be removed."""

import ast
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from dsv4lab import experiments, workspace
from dsv4lab.base import files
from dsv4lab.report import presentation, redrawn
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results

STORED = ROOT / "tests" / "stored"
WITHOUT = """
from dsv4lab.report import published, site
from dsv4lab.report.article import draft
from dsv4lab.runs import every_run
index = site.build()
path = index.with_name("draft.md")
path.write_text(draft.write([*every_run(), published.run("dsw")], "en", path))
"""


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_presentation_is_read_alone_and_imports_no_experiment():
    printed = python(
        "import sys\n"
        "from dsv4lab.report import presentation\n"
        "presentation.every()\n"
        "print(*sys.modules)"
    )
    loaded = printed.split()
    folders = [name.removesuffix(".reporting") for name in loaded if name.endswith(".reporting")]
    assert "dsv4lab.experiments.load" in folders and not set(folders) & set(loaded)


def test_the_reports_code_names_no_experiments_stage():
    of_experiments = {name for name, each in experiments.every().items() if each.settings}
    of_experiments -= {"launch", "load"}  # also a kind of record, and a key of a study's file
    folder = workspace.PACKAGE / "report"
    for path in (*folder.glob("*.py"), *folder.glob("article/*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not texts & of_experiments, path


@pytest.mark.needs()
@pytest.mark.slow
def test_a_run_and_a_study_open_whole_when_their_experiments_have_been_removed(tmp_path):
    removed = ("sweep", "tuning", "negative", "tool_calls", "__pycache__")
    copy = tmp_path / "checkout"
    shutil.copytree(workspace.PACKAGE, copy / "dsv4lab", ignore=shutil.ignore_patterns(*removed))
    shutil.copytree(ROOT / "params", copy / "params")
    for name in ("format-1", "format-1-cpu"):
        shutil.copytree(STORED / name, tmp_path / "outputs" / "runs" / name)
    assert "Left out" not in python(WITHOUT, cwd=copy)

    site = tmp_path / "outputs" / "site"
    for name in ("format-1", "format-1-cpu"):
        page = (site / "runs" / name / "index.html").read_text()
        for stage in set(Run(STORED / name).read()["stages"]) - {"report"}:
            exhibits = Results(Run(STORED / name), stage).read()["exhibits"]
            with_files = [each["file"] for each in exhibits if each["kind"] != "text"]
            assert all(f'"{stage}/{file}.' in page for file in with_files), stage
    assert "index_topk=" in (site / "runs" / "format-1" / "index.html").read_text()  # of a miss
    assert (site / "runs" / "published-dsw" / "launch" / "table-gates.csv").exists()
    assert not (site / "runs" / "published-dsw" / "topk_sweep").exists()
    assert ".topk_sweep.matrix }}" in (site / "draft.md").read_text()


def test_an_older_figure_is_drawn_once_and_again_when_its_data_changes(tmp_path, monkeypatch):
    run = Run(shutil.copytree(STORED / "format-1-cpu", tmp_path / "old"))
    results = Results(run, "needle")
    first = redrawn.in_chinese(results, "figure-heatmap")
    assert first.keys() == {"png", "svg"}

    drawn = []
    monkeypatch.setitem(presentation.of("needle").redrawn, "figure-heatmap", drawn.append)
    assert redrawn.in_chinese(results, "figure-heatmap") == first and not drawn
    files.write_json(results.folder / "trials-trials.json", {"rows": []})
    assert redrawn.in_chinese(results, "figure-heatmap") == {} and drawn
