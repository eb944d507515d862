"""The notebooks, alone under papermill and in order under `dsv4lab run`."""

import re
import signal
import subprocess
import time

import nbformat
import pytest
import scrapbook
from helpers import BIN, ROOT, cli, cli_json, papermill, spawned

import dsv4lab
from dsv4lab import experiments
from dsv4lab.errors import BadInput
from dsv4lab.runs import every_run
from dsv4lab.server import registry


def statuses(run):
    return {name: stage["status"] for name, stage in run.read()["stages"].items()}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_has_parameters_and_no_outputs(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert code[0].metadata["tags"] == ["parameters"]
    assert not any(cell.outputs or cell.execution_count for cell in code)


@pytest.mark.slow
def test_alone_a_notebook_keeps_its_server_reuses_results_and_stops_on_request(toy, tmp_path):
    out = tmp_path / "out.ipynb"
    done = papermill("06_needle", out, tmp_path, profile=toy, lengths="[512,1K]", depths=0.5)
    assert done.returncode == 0, done.stderr
    scraps = scrapbook.read_notebook(str(out)).scraps
    assert scraps["conclusion"].data["lines"][0].startswith("Found 2 of 2")
    assert "image/png" in scraps["heatmap"].display["data"]
    assert "dsv4lab server down toy" in out.read_text() and len(registry.running()) == 1

    papermill(
        "06_needle", out, tmp_path, profile=toy, lengths=512, depths="0,0.5", keep_server="false"
    )
    (run,) = every_run()
    assert "Continuing the run" in out.read_text()
    assert "Found 3 of 3" in out.read_text() and "Stored results reused: 2, " in out.read_text()
    assert (len(run.records.of("needle")), len(run.records.of("launch"))) == (3, 1)
    assert spawned() == []


def test_alone_a_notebook_says_what_to_run_first(tmp_path):
    done = papermill("05_launch", tmp_path / "o.ipynb", "/", profile="dsw")
    assert done.returncode == 1 and "Run notebooks/02_download.ipynb first" in done.stderr
    assert statuses(every_run()[0]) == {"launch": "failed"}


@pytest.mark.needs("sweep")
def test_alone_a_stage_that_cannot_apply_says_why(tmp_path):
    done = papermill("09_topk_sweep", tmp_path / "o.ipynb", tmp_path, profile="endpoint")
    assert done.returncode == 0 and "started by someone else" in (tmp_path / "o.ipynb").read_text()


def test_only_matching_settings_continue_a_run(toy):
    first = dsv4lab.open(toy).run
    assert dsv4lab.open(toy, lengths="4K").run == first
    assert dsv4lab.open(toy, "new").run != first
    changed = dsv4lab.open(toy, settings="model.overrides.index_topk=8").run
    assert changed.profile.model.overrides == {"index_topk": 8}
    with pytest.raises(BadInput, match="has other settings"):
        dsv4lab.open(toy, first.name, settings="model.overrides.index_topk=8")


@pytest.mark.slow
def test_a_failed_launch_skips_the_rest_and_still_gets_a_report(toy, tmp_path):
    only = ("--only", "launch,needle", "--only", "11")
    done = cli("run", toy, "--set", "engine.env.FAKE_FAULT=exit", *only)
    assert done.returncode == 1
    assert statuses(every_run()[0]) == {"launch": "failed", "needle": "skipped", "report": "passed"}
    assert done.stdout.splitlines()[-1] == f"Report: {tmp_path}/outputs/site/index.html"
    assert "3.25 GiB KV cache is needed" in (tmp_path / "outputs/site/index.html").read_text()


@pytest.mark.slow
def test_a_url_is_probed_and_a_models_markup_stays_text(serve, tmp_path):
    markup = "=1+1 <script>alert(1)</script><img src=//127.0.0.1:9/x>"
    server = serve(answer=lambda prompt: "Paris" if "France" in prompt else markup)
    done = cli(
        "run", "--url", server.url, "--only", "download,launch,needle", "--out", tmp_path / "o"
    )
    assert done.returncode == 1 and "Found 0 of 6 keys" in done.stdout, done.stdout
    assert "[download] skipped" in done.stdout and not list(tmp_path.glob("o/runs/*/notebooks/02*"))
    pages = [page.read_text() for page in tmp_path.glob("o/site/**/*.html")]
    assert not any("<script" in page or "<img src=//" in page for page in pages)
    assert sum("&lt;script&gt;" in page for page in pages) >= 3
    assert ",'=1+1 " in next(tmp_path.glob("o/site/runs/*endpoint/needle/trials*.csv")).read_text()


def test_each_kernel_of_a_batch_is_new_and_imports_from_the_working_folder(serve, tmp_path):
    (tmp_path / "params").mkdir()
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "helper.py").write_text("seen = []")
    cells = [
        nbformat.v4.new_code_cell("run = None\nstage = None", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(
            "import dsv4lab, helper, numpy; helper.seen.append(1)\n"
            "said = f'Seen {len(helper.seen)}, drew {numpy.random.rand()}'\n"
            "dsv4lab.open(None, run, stage=stage).conclude(said)"
        ),
    ]
    (book := nbformat.read(ROOT / "notebooks" / "template.ipynb", 4)).cells = cells
    for name in ("one", "two"):
        nbformat.write(book, tmp_path / "notebooks" / f"{name}.ipynb")
    done = cli("run", "--url", serve().url, "--only", "one,two", cwd=tmp_path)
    assert len(set(re.findall(r"Seen 1, drew (\S+)", done.stdout))) == 2, done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_records_and_leaves_no_process(toy, number):
    slow = ("--set", "engine.env.FAKE_DELAY_S=0.2", "--set", "needle.repeats=500")
    argv = [BIN / "dsv4lab", "run", toy, "--only", "needle", *slow]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as runner:
        while not (every_run() and every_run()[0].records.of("needle")):
            assert runner.poll() is None
            time.sleep(0.1)
        runner.send_signal(number)
    assert runner.returncode == 130
    assert statuses(every_run()[0]) == {"needle": "interrupted"}
    assert spawned() == []


@pytest.mark.needs("sweep")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cpu", "mnii"), "Did you mean 'mini'"),
        (("cpu", "--only", "nedle"), "Did you mean 'needle'"),
        (("cpu", "--set", "needle.lengths=32K"), "over the max-model-len"),
        (("cpu", "--set", "topk_sweep.values=8"), "has no indexer"),
        (("dsw", "--set", "topk_sweep.values=abc"), "not a count"),
        (("~nobody-at-all/x",), "No profile"),
        (("endpoint",), "--url"),
    ],
)
def test_a_mistake_stops_the_batch_before_anything_starts(arguments, message):
    done = cli("run", *arguments)
    assert done.returncode == 2 and message in done.stderr
    assert every_run() == []


def test_check_shows_the_launch_command_on_any_machine():
    _, answer = cli_json("check", "dsw")
    assert answer["env"]["VLLM_ROCM_USE_AITER"] == "1"
    assert answer["argv"][1:3] == ["-m", "vllm.entrypoints.openai.api_server"]
    assert {stage.notebook for stage in experiments.every().values()} <= {
        p.name for p in (ROOT / "notebooks").iterdir()
    }
