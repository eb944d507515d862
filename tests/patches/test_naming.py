"""The names that record ids and stored tryouts hash depend on our runtime's code alone."""

import hashlib
import json
import shutil

import pytest
import wheels
from harness import surveyed
from helpers import ROOT

from dsv4lab import patches
from dsv4lab.base import files
from dsv4lab.patches import fast, naming, sources
from dsv4lab.server import patching

# For gfx942 and any flags. If one changes, stored runs on that vLLM no longer resume.
OVERLAYS = {"0.20.1": "eec5f12741729ef6", "0.28.0": "950ea967184d0a44"}
# If one changes, stored tryouts no longer hold. Only a change of code may do that.
KERNELS = {"0.20.1": "55d9f847df42f19e", "0.28.0": "d541259a90825e1c"}
SAMPLE = '''
"""A module."""
import a.b as c
from . import d

class E(F, g=None):
    """A class."""

@h
async def i(j, /, k: "l" = 1.0, *m, n, o=True, **p) -> None:
    """A function."""
    return {**p, u"é": f"{j!r:>{k}} {n=}" "", b"": [..., 1j, -1][::2]}, lambda: (yield)
'''


@pytest.fixture
def edit_runtime(tmp_path, monkeypatch):
    """A function that edits a file in a copy of runtime/, which the patches then use."""
    runtime = shutil.copytree(patches.RUNTIME, tmp_path / "runtime")
    for module in (patches, naming, fast):
        monkeypatch.setattr(module, "RUNTIME", runtime)

    def edit(name, change):
        (runtime / name).write_text(change((runtime / name).read_text()))

    return edit


def survey_anew():
    return sources.survey(patches.install_at(wheels.vllm("0.20.1")), "gfx942")


def names(survey):
    return patching.content(survey), fast.Site(survey.patched_source()).code()


def with_other_prose(text):
    return text.replace('"""', '"""More words. ', 1) + "\n# A comment\n"


@pytest.mark.parametrize("version", OVERLAYS)
def test_the_names_are_those_that_stored_runs_and_tryouts_have(version):
    assert names(surveyed(version)) == (OVERLAYS[version], KERNELS[version])


def test_the_stored_patched_runs_overlay_keeps_its_name(edit_runtime):
    table = ROOT / "tests/stored/format-1-patched/stages/patches/table-files.json"
    stored = {row["path"]: row["sha256"] for row in json.loads(table.read_text())["rows"]}
    edit_runtime("topk_order.py", with_other_prose)
    survey = sources.survey(surveyed("0.28.0").install, "gfx942")
    for path in ("vllm/_dsv4lab/__init__.py", "vllm/_dsv4lab/topk_order.py"):
        assert naming.of_overlay({path: survey.files[path]}) == files.digest({path: stored[path]})


def test_a_comment_or_docstring_changes_no_name_but_the_overlay_is_built_anew(edit_runtime):
    before = surveyed("0.20.1")
    edit_runtime("mhc.py", with_other_prose)  # it is in the overlay, and a kernel goes into it
    edit_runtime("fast/topk.py", with_other_prose)
    after = survey_anew()
    assert after.files != before.files
    assert names(after) == (OVERLAYS["0.20.1"], KERNELS["0.20.1"])
    assert patching.location(after) != patching.location(before)


def test_a_changed_constant_changes_both_names_and_a_later_comment_does_not(edit_runtime):
    edit_runtime("chunks.py", lambda text: f"{text}LIMIT = 1\n")
    first = names(survey_anew())
    edit_runtime("chunks.py", with_other_prose)
    assert names(survey_anew()) == first
    edit_runtime("chunks.py", lambda text: text.replace("LIMIT = 1", "LIMIT = 2"))
    second = names(survey_anew())
    assert len({*first, *second, OVERLAYS["0.20.1"], KERNELS["0.20.1"]}) == 6


def test_someone_elses_version_of_a_runtime_file_is_named_by_its_bytes():
    path = "vllm/_dsv4lab/chunks.py"
    content = (patches.RUNTIME / "chunks.py").read_bytes() + b"# mine\n"
    checksums = {path: hashlib.sha256(content).hexdigest()}
    assert naming.of_overlay({path: content}) == files.digest(checksums)


def test_the_form_of_code_never_changes():
    assert files.digest(naming.code_of(SAMPLE)) == "83e8f9bd22a2573d"


def test_values_that_python_calls_equal_are_other_code():
    assert len({naming.code_of(f"x = {value}") for value in ("1", "1.0", "True", "'1'")}) == 4
