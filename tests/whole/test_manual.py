"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shutil

import pytest
import wheels
import yaml
from helpers import ROOT, cli, cli_json

from dsv4lab.base import files
from dsv4lab.report import site
from dsv4lab.runs import every_run

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])


def examples(page, language="python"):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_named_file_exists(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    named = re.findall(r"`((?:dsv4lab|tests|scripts)/[\w./-]+)", page.read_text())
    assert [name for name in named if not (ROOT / name).exists() and "echo" not in name] == []


def test_the_python_api(serve):
    server = serve()
    exec("\n".join(examples("api")), {"url": server.url})
    (run,) = every_run()
    page = (site.build().parent / "runs" / run.name / "index.html").read_text()
    assert "Copying holds." in page and "Found 4 of 4 keys at 1K, 2K" in page
    assert list(run.frame("ask").query("topic == 'sums'")["requests.thinking"]) == [False, True]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package to edit, which the commands then run."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "edited"))
    for name in ("params", "notebooks", "dsv4lab"):
        copy = shutil.copytree(ROOT / name, tmp_path / "edited" / name)
    return copy


def add(path, entry, section=None):
    known = yaml.safe_load(path.read_text())
    (known[section] if section else known).update(yaml.safe_load(entry))
    path.write_text(yaml.safe_dump(known, sort_keys=False))


def test_a_new_kind_of_failure_is_one_entry(package, tmp_path):
    add(
        package / "tools" / "diagnosis" / "failures.yaml",
        examples("extending", "yaml")[1],
        "kinds",
    )
    (tmp_path / "log").write_text("OSError: [Errno 24] Too many open files: 'config.json'\n")
    assert cli_json("diagnose", tmp_path / "log")[1]["kind"] == "too_many_files"


@pytest.mark.needs()
def test_a_new_patch_is_one_file(package, tmp_path):
    (package / "patches" / "catalogue" / "patient.py").write_text(examples("extending")[2])
    stock, out = ("--vllm", wheels.vllm("0.26.0"), "--gpu", "gfx942"), tmp_path / "overlay"
    done = cli("patch", "build", *stock, "--set", "patches.enable=patient", "--out", out)
    assert done.returncode == 0, done.stderr
    assert '_READY_TIMEOUT_S", "3600")' in (out / "vllm" / "envs.py").read_text()


@pytest.mark.slow
def test_a_new_engine_is_three_entries(package, toy):
    add(package / "server" / "engines.yaml", examples("extending", "yaml")[2])
    add(package / "server" / "environment.yaml", "sglang: SGLang", "packages")
    add(package / "server" / "environment.yaml", "sglang: [sglang]", "distributions")
    schema = package / "profile" / "schema.py"
    schema.write_text(schema.read_text().replace('Literal["vllm",', 'Literal["sglang", "vllm",'))
    for name, text in {
        "sglang-1.0.dist-info/METADATA": "Name: sglang\nVersion: 1.0",
        "sglang/launch_server.py": "import sys; sys.argv[1] = '--model'\n"
        "import vllm.entrypoints.openai.api_server",
    }.items():
        files.write(package.parent / name, text)
    done = cli("run", toy, "--set", "engine.kind=sglang", "--only", "needle")
    assert done.returncode == 0 and "Found 4 of 4 keys" in done.stdout, done.stdout + done.stderr
    assert "with SGLang 1.0 on" in (toy.parent / "outputs" / "site" / "index.html").read_text()
