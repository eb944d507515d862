"""Notebooks as people play in them: cells run one by one in a live kernel, also after an error."""

import json
import os
import re
import shutil

import nbformat
import pandas as pd
import papermill as pm
import pytest
import scrapbook
from helpers import BIN, ROOT, cli, sets, snapshot, spawned
from jupyter_client.manager import start_new_kernel

from dsv4lab.report import site
from dsv4lab.runs import every_run

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture
def kernel(tmp_path):
    """Runs a cell, and gives the name of its error, or None, and what it printed."""
    manager, client = start_new_kernel(cwd=tmp_path)

    def run(code):
        said = []
        reply = client.execute_interactive(code, output_hook=lambda m: said.append(m["content"]))
        text = "".join(out.get("text") or "".join(out.get("traceback", "")) for out in said)
        return reply["content"].get("ename"), text

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def cells(name, **parameters):
    """A notebook's code, and then the variation that its last cell suggests."""
    book = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    first, *rest = (cell.source for cell in book.cells if cell.cell_type == "code")
    given = "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    return [first + given, *rest, *re.findall(r"```python\n(.*?)```", book.cells[-1].source, re.S)]


def play(kernel, name, **parameters):
    done = [kernel(cell) for cell in cells(name, **parameters)]
    assert [result for result in done if result[0]] == []
    return "".join(text for _, text in done)


def states(run):
    return {name: state["status"] for name, state in run.read()["stages"].items()}


@pytest.mark.slow
def test_playing_never_harms_a_finished_stage(kernel, toy):
    play(kernel, "06_needle", profile=str(toy), lengths="1K")
    (run,) = every_run()
    finished = snapshot(run.path / "stages" / "needle")
    for cell in cells("00_start_here", profile=str(toy))[:8]:
        assert kernel(cell)[0] is None
    for cell in cells("06_needle")[:2]:
        assert kernel(cell)[0] is None
    assert kernel("lab.table('rates', 'Mine', [{'a': 1}]); oops")[0] == "NameError"
    assert snapshot(run.path / "stages" / "needle") == finished and every_run() == [run]
    assert states(run)["needle"] == "passed"

    play(kernel, "06_needle", lengths="2K")
    book = nbformat.read(run.path / "notebooks" / "06_needle.ipynb", 4)
    nbformat.validate(book)
    page = (site.build().parent / "runs" / run.name / "06_needle.html").read_text()
    assert "Found 4 of 4 keys at 1K, 2K" in page and page.count('<img alt="figure"') == 2
    assert "oops" not in page and "Found 2 of 2" not in page


def test_only_a_failure_of_the_server_fails_a_stage(kernel, toy):
    broken = {"profile": str(toy), "settings": "engine.env.FAKE_FAULT=exit"}
    for cell in cells("06_needle", **broken)[:2]:
        kernel(cell)
    assert kernel("oops")[0] == "NameError" and states(every_run()[0]) == {}
    assert kernel("needle.measure(lab)")[0] == "ServerFailed"
    assert states(every_run()[0]) == {"needle": "failed"}


@pytest.mark.needs("sweep")
def test_a_skipped_stage_raises_nothing_and_the_next_lab_works(kernel, serve):
    said = play(kernel, "09_topk_sweep", profile="endpoint")
    assert "started by someone else" in said and states(every_run()[0]) == {"topk_sweep": "skipped"}
    assert kernel("print(6 * 7)") == (None, "42\n")
    said = play(kernel, "05_launch", profile="endpoint", settings={"engine.url": serve().url})
    assert "Skipped" not in said and states(every_run()[1]) == {"launch": "passed"}


def test_the_template_concludes_on_the_words_that_it_was_last_given(kernel, serve):
    given = {"profile": "endpoint", "settings": {"engine.url": serve().url}}
    for words in (["a", "b", "c"], "delta,eps"):
        play(kernel, "template", words=words, **given)
    assert len(every_run()[0].frame()) == 5 and "0 of 2 words" in site.build().read_text()


def test_a_full_folder_is_explained_by_the_cell_alone(kernel, serve):
    play(kernel, "template", profile="endpoint", settings={"engine.url": serve().url})
    kernel(cells("template")[1])
    kernel(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, resource.RLIM_INFINITY))"
    )
    error, text = kernel("lab.conclude('Done.')")
    assert error == "Failed" and "Free some space" in text and "callback" not in text
    assert states(every_run()[0]) == {"template": "passed"}


@pytest.mark.needs()
@pytest.mark.slow
def test_each_variation_that_a_notebook_suggests_runs(kernel, toy):
    settings = [
        "canary={enabled: true, size: tiny, needles: 1, low_topk: false}",
        "tool_calls.suites=two_turn",
        "load={streams: 2, output_tokens: 2}",
        "topk_sweep={values: 512, lengths: 512, depths: 0}",
    ]
    for name in ("01b_canary", "07_tool_calls", "08_load", "09_topk_sweep"):
        assert "Skipped" not in play(kernel, name, profile=str(toy), settings=settings)
    assert set(states(every_run()[0]).values()) == {"passed"}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_papermill_reads_every_parameter(path):
    assigned = re.findall(r"^(\w+) =", cells(path.stem)[0], re.M)
    assert list(pm.inspect_notebook(str(path))) == assigned and "profile" in assigned


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    cli("init", tmp_path / "home")
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home" / "notebooks"


@pytest.mark.needs()
@pytest.mark.slow
def test_a_notebook_of_ones_own_runs_in_a_batch_with_its_settings(workspace, serve):
    shutil.copy(workspace / "template.ipynb", workspace / "12_copying.ipynb")
    server, own = serve(), sets("experiments.copying.words=[x, y, z]")
    done = cli("run", "--url", server.url, "--only", "copying", *own)
    assert done.returncode == 0 and "0 of 3 words" in done.stdout, done.stdout + done.stderr
    (run,) = every_run()
    assert states(run) == {"copying": "passed"} and list(run.frame().word) == ["x", "y", "z"]
    scraps = scrapbook.read_notebook(str(run.path / "notebooks" / "own_copying.ipynb")).scraps
    assert isinstance(scraps["answers"].data, pd.DataFrame)
    assert "image/png" in scraps["copies"].display["data"]
    assert (
        "own_copying.html" in (site.build().parent / "runs" / run.name / "index.html").read_text()
    )


@pytest.mark.slow
def test_a_mistake_about_ones_own_notebook_is_named(workspace, serve):
    url = ("--url", serve().url)
    book = json.loads((workspace / "template.ipynb").read_text())
    (workspace / "typo.ipynb").write_text(json.dumps(book).replace("lab.frame()", "oops"))
    (workspace / "bare.ipynb").write_text(json.dumps(book).replace('"parameters"', '"other"'))
    (workspace / "torn.ipynb").write_text("{")
    for name, message in (
        ("tpyo", "Did you mean 'typo'"),
        ("bare", "tagged 'parameters'"),
        ("torn", "not a Python notebook"),
    ):
        done = cli("run", *url, *sets(f"experiments.{name}={{}}"))
        assert done.returncode == 2 and message in done.stderr and every_run() == []
    done = cli("run", *url, "--only", "typo", *sets("experiments.typos.words=a"))
    assert done.returncode == 2 and "Did you mean 'typo'" in done.stderr
    done = cli("run", *url, "--only", "typo", *sets("experiments.typo.wrods=a"))
    assert done.returncode == 1 and "NameError" in done.stdout
    assert "never names experiments.typo.wrods" in done.stdout


@pytest.mark.slow
def test_several_papermill_runs_are_gathered(toy, tmp_path):
    out, given = tmp_path / "out.ipynb", {"key": "model.overrides.index_topk", "values": [8, 512]}
    parameters = {"profile": str(toy), "lengths": "1K", **given}
    book = pm.execute_notebook(NOTEBOOKS / "gather_runs.ipynb", out, parameters, progress_bar=False)
    printed = "".join(o.get("text", "") for cell in book.cells for o in cell.get("outputs", ()))
    assert re.findall(r"index_topk=(\d+) failed. Found 0 of 2", printed) == ["8"]
    rates = scrapbook.read_notebook(str(out)).scraps["rates"].data
    assert rates.set_index(given["key"]).pass_rate.to_dict() == {8: 0.0, 512: 1.0}
    assert len(every_run()) == 2 and spawned() == []


@pytest.mark.slow
@pytest.mark.needs("bisect", "locate")
@pytest.mark.slow
def test_one_notebook_goes_from_a_wrong_server_to_a_bug_report(toy, tmp_path):
    changes = {"engine.flags.seed": 7, "model.overrides.index_topk": 8}
    parameters = {"profile": str(toy), "changes": changes}
    out = tmp_path / "out.ipynb"
    pm.execute_notebook(NOTEBOOKS / "find_the_cause.ipynb", out, parameters, progress_bar=False)
    assert "The observer cannot go into this vLLM" in out.read_text()
    (bisected, tried) = every_run()
    assert list(bisected.read()["stages"]) == ["bisect"]
    assert tried.read()["stages"]["try_fix"]["status"] == "passed"
    assert "index_topk" in (tmp_path / "outputs/cause/report/issue.md").read_text()
    assert (tmp_path / "outputs/cause/stack/start.sh").is_file()


def test_a_value_that_cannot_be_measured_stops_the_gathering(toy, tmp_path):
    parameters = {"profile": str(toy), "key": "needle.sede", "values": [1]}
    with pytest.raises(pm.PapermillExecutionError, match="sede"):
        pm.execute_notebook(NOTEBOOKS / "gather_runs.ipynb", tmp_path / "out.ipynb", parameters)


def test_the_command_has_a_version_and_is_on_a_registered_kernels_path(tmp_path, monkeypatch):
    assert re.fullmatch(r"dsv4lab \d+\.\d+\.\d+\n", cli("--version").stdout)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("PATH", os.environ["PATH"].replace(str(BIN), ""))
    cli("kernel")
    manager, client = start_new_kernel(kernel_name="dsv4lab")
    try:
        reply = client.execute_interactive("import shutil; assert shutil.which('dsv4lab')")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
