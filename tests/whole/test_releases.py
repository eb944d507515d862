"""scripts/check_release.py, on a few releases. The docs' table comes from a run on all of them."""

import runpy
import subprocess
import sys

import pytest
from helpers import ROOT
from packaging.version import Version

from dsv4lab.tools import kv_plan

SCRIPT = ROOT / "scripts" / "check_release.py"


def cells(line):
    return [cell.strip() for cell in line.strip("|\n").split("|")]


def statuses(page, version):
    """The column of the table of patches that holds this version."""
    head, _, *rows = page[page.index("| Patch |") :].partition("\n\n")[0].splitlines()
    spans = [[Version(end) for end in span.split(" to ")] for span in cells(head)[1:]]
    (column,) = [n for n, ends in enumerate(spans, 1) if ends[0] <= Version(version) <= ends[-1]]
    return {cells(row)[0]: cells(row)[column] for row in rows}


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.20.1", "0.26.0", "0.35.0"])
def test_patches_flags_and_plans_agree_with_the_wheel_and_the_docs(version):
    argv = [sys.executable, SCRIPT, version, "--cases", "10"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    page = (ROOT / "docs" / "releases.md").read_text()
    assert statuses(done.stdout, version) == statuses(page, version)


def test_a_plan_that_differs_from_vllms_is_reported():
    script = runpy.run_path(SCRIPT)
    launch, result = script["Launch"]("dense", script["DENSE"], {}), script["Result"]("0.28.0")
    script["add_cases"](launch, Version("0.28.0"), 1)
    outcomes = [script["expected"](plan) for _, plan in launch.cases]
    assert [outcome["fits"] for outcome in outcomes[:2]] == [True, False]  # a byte apart
    script["check_plans"](result, [launch], [[outcomes[0], *outcomes[:1], *outcomes[2:]]])
    assert len(result.problems) == 1 and "1 of 4 plans" in result.problems[0]


def test_the_docs_list_every_release_on_which_the_plan_is_sure():
    page = (ROOT / "docs" / "releases.md").read_text()
    assert [name for name in kv_plan.CHECKED if f"\n| {name} |" not in page] == ["0.26.1rc1.dev229"]
