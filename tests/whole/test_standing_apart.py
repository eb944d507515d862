"""The core is small, and works with any optional experiment deleted or a new one added."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, cli, cli_json, sets

from dsv4lab import experiments, workspace
from dsv4lab.runs import every_run

FOLDERS = ROOT / "dsv4lab" / "experiments"
ALWAYS_THERE = {"preparation", "launch", "needle", "load"}
SHARED_PARTS = {"points", "prefill", "primer", "rates", "stats"}
INSTALLED = {path.parent.name for path in FOLDERS.glob("*/__init__.py")}
OPTIONAL = sorted(INSTALLED - ALWAYS_THERE - SHARED_PARTS)
STAGE_OF = {"sweep": "topk_sweep", "negative": "negative_cases"}
MOST_LINES = 7000
LOADED = """
import json, sys
files = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
print(json.dumps({name: file for name, file in files.items() if name.startswith("dsv4lab")}))
"""
IMPORT_EVERYTHING = """
import importlib, pathlib, dsv4lab
from dsv4lab import experiments, profile
from dsv4lab.report import presentation
from dsv4lab.server import preflight
package = pathlib.Path(dsv4lab.__file__).parent
for path in package.rglob("*.py"):
    parts = path.relative_to(package.parent).with_suffix("").parts
    needs_the_canary = "of_canary" in parts and "canary" not in experiments.every()
    if not (needs_the_canary or {"runtime", "observer", "__main__"} & set(parts)):
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
for name in profile.names():
    problems = preflight.settings_problems(profile.load(name))
    assert {problem.kind for problem in problems} <= {"no_url"}, problems
for name in experiments.every():
    presentation.of(name)
print(*experiments.every())
"""


def python(code):
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def loaded_by(code):
    """The lines of each module of the package that this code loads."""
    files = json.loads(python(code + LOADED))
    return {name: Path(file).read_text().count("\n") for name, file in files.items()}


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "'mini', stage='needle'",
        "'dsw', stage='launch', settings='engine.python=no-such-python'",
        "'endpoint', stage='mine'",
    ],
)
def test_opening_a_lab_loads_little_and_no_experiments_work(arguments):
    lines = loaded_by(f"import dsv4lab\nfor _ in range(2): dsv4lab.open({arguments})")
    assert sum(lines.values()) <= MOST_LINES
    of_experiments = [name for name in lines if name.startswith("dsv4lab.experiments.")]
    assert of_experiments and all(name.endswith(".stage") for name in of_experiments)


def test_the_help_loads_no_commands_work():
    lines = loaded_by("from dsv4lab import cli\ncli.whole_app()")
    assert "dsv4lab.experiments.needle.command" in lines
    assert not {"dsv4lab.profile", "dsv4lab.lab", "dsv4lab.experiments.needle"} & lines.keys()


def test_only_a_missing_folder_counts_as_removed():
    folders = {stage: folder for folder, stage in STAGE_OF.items()}
    for stage in experiments.removed():
        assert folders.get(stage, stage) not in INSTALLED
    assert "start_here" not in experiments.removed()


def test_every_deferred_function_is_there():
    for experiment in experiments.every().values():
        assert list(experiment.verdicts([])) == list(experiment.durations([])) == []
        assert list(experiment.paired([], [])) == []


def without_readings(status, answer):
    """A check's answer, less the figures in its messages. Free memory changes by the second."""
    for problem in answer["problems"]:
        problem["message"] = re.sub(r"[\d.]+ GB", "GB", problem["message"])
    return status, answer


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A function that copies the project without some experiments. Commands then run the copy."""

    def copy(*removed):
        folder = tmp_path / "checkout"

        def left_out(parent, names):
            return set(removed) if Path(parent) == FOLDERS else set()

        for name in ("dsv4lab", "notebooks", "params", "env_report"):
            shutil.copytree(ROOT / name, folder / name, ignore=left_out)
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.chdir(folder)
        return folder

    return copy


@pytest.mark.slow
@pytest.mark.parametrize("folder", OPTIONAL)
def test_the_rest_imports_and_checks_every_profile_without_one_experiment(folder, checkout):
    checkout(folder)
    gone = STAGE_OF.get(folder, folder)
    left = [name for name in experiments.every() if name != gone]
    assert python(IMPORT_EVERYTHING).split() == left


@pytest.mark.slow
def test_a_study_runs_and_stored_runs_open_with_no_optional_experiment(checkout, toy, tmp_path):
    for path in (ROOT / "tests" / "stored").glob("format-*"):
        shutil.copytree(path, tmp_path / "outputs" / "runs" / path.name)
    checkout(*OPTIONAL)
    done = cli("run", toy, "--force", *sets("load={streams: 2, output_tokens: 4}"))
    assert done.returncode == 0, done.stdout + done.stderr
    states = every_run("toy")[-1].read()["stages"]
    assert [name for name, state in states.items() if state["status"] == "passed"] == [
        *("environment", "download", "runtime_tree", "patches"),
        *("launch", "needle", "load", "report"),
    ]
    page = (tmp_path / "outputs" / "site" / "runs" / "format-1" / "index.html").read_text()
    assert "Use index_topk" in page and "figure-matrix" in page
    assert cli_json("compare", "format-1", "format-1")[1]["changes"] == []
    refused = cli("check", toy, *sets("audit.enabled=true"))
    assert refused.returncode == 2 and "not installed" in refused.stderr
    assert cli("run", toy, "--only", "audit").returncode == 2
    assert cli("init", tmp_path / "home").returncode == 0
    assert not list(tmp_path.glob("home/notebooks/*audit*"))
    for path in tmp_path.glob("home/params/*.yaml"):
        own, shipped = (cli_json("check", each) for each in (path, path.stem))
        assert without_readings(*own) == without_readings(*shipped)
        loading = f"from dsv4lab.profile import load; print(load('{path}') == load('{path.stem}'))"
        assert python(loading) == "True"


@pytest.mark.slow
def test_the_other_tests_pass_with_no_optional_experiment(checkout):
    """Every test file is imported. Those of the core, and of the needle, are run."""
    folder = checkout(*OPTIONAL)
    for name in ("tests", "docs", "scripts"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    chosen = "(test_profile or test_language or test_needle or test_lab) and not slow"
    argv = [sys.executable, "-m", "pytest", "-q", "-k", chosen]
    env = os.environ | {"DSV4LAB_CACHE": str(workspace.cache())}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.slow
@pytest.mark.needs("audit", "tuning")
def test_an_experiment_is_skipped_without_one_that_it_builds_on(checkout, toy):
    checkout("audit")
    done = cli("run", toy, "--only", "tuning", *sets("tuning.keys={max-num-seqs: [1, 2]}"))
    assert done.returncode == 3 and "builds on the experiment audit" in done.stdout


@pytest.mark.slow
def test_a_new_experiment_is_one_module_and_a_notebook(checkout, serve, tmp_path):
    folder = checkout()
    page = (ROOT / "docs" / "extending.md").read_text()
    module, cell = re.findall(r"```python\n(.*?)```", page, re.S)[:2]
    (folder / "dsv4lab" / "experiments" / "echo.py").write_text(module)
    parameters = nbformat.v4.new_code_cell("profile = run = keep_server = None")
    parameters.metadata["tags"] = ["parameters"]
    notebook = nbformat.read(folder / "notebooks" / "template.ipynb", 4)
    notebook.cells = [parameters, nbformat.v4.new_code_cell(cell)]
    nbformat.write(notebook, folder / "notebooks" / "08b_echo.ipynb")

    for answer, status in (("echo", 0), ("junk", 1)):
        server = serve(answer=lambda _, answer=answer: answer)
        done = cli("run", "--url", server.url, "--only", "echo", *sets("echo.repeats=12"))
        assert done.returncode == status, done.stdout + done.stderr
    assert "Echoes: 0 of 12." in (tmp_path / "outputs" / "site" / "index.html").read_text()
    names = [path.name for path in sorted((tmp_path / "outputs" / "runs").iterdir())]
    assert cli_json("compare", *names)[1]["regressions"] == ["stage echo", "echoes"]
    assert "Did you mean 'repeats'" in cli("check", "cpu", *sets("echo.repeat=3")).stderr


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("stage.py", 'Experiment("06z", "needle", "Mine").register()', "Two experiments"),
        ("stage.py", 'Experiment("06z", "mine", "M", settings=(Same,)).register()', "Two sections"),
        ("stage.py", 'Experiment("06z", "mine", "Mine").register()', "notebooks/06z_mine.ipynb"),
        ("command.py", "import typer\napp = typer.Typer()\napp.command('needle')(id)", "Two comm"),
    ],
)
def test_a_mistake_in_a_new_experiment_is_named(file, text, words, checkout):
    folder = checkout() / "dsv4lab" / "experiments" / "parrot"
    folder.mkdir()
    imports = "from dsv4lab.experiments import Experiment\n"
    imports += "from dsv4lab.experiments.needle.stage import NeedleSettings as Same\n"
    (folder / file).write_text(imports + text)
    done = cli("run", "mini")
    assert done.returncode == 2 and words in done.stderr
