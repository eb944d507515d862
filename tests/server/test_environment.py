import json
import os
import sys

import pytest
from helpers import cli_json

from dsv4lab.base.processes import Output
from dsv4lab.profile.schema import Engine
from dsv4lab.server import engines, environment
from dsv4lab.server.machine import gpus, packages

ROCMINFO = """\
*******
Agent 1
*******
  Name:                    Some Processor
  Device Type:             CPU
  Compute Unit:            96
*******
Agent 2
*******
  Name:                    gfx942
  Marketing Name:          Test Accelerator
  Device Type:             GPU
  Compute Unit:            80
  Pool Info:
    Pool 1
      Size:                    201310208(0xbffc000) KB
  ISA Info:
      Name:                    amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-
"""
VRAM = {"card0": {"VRAM Total Memory (B)": "206141652992", "VRAM Total Used Memory (B)": "3000"}}


@pytest.fixture
def tool(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


def test_the_tools_fill_in_for_each_other_and_a_hanging_one_is_reported(tool):
    tool("rocminfo", f"cat <<'END'\n{ROCMINFO}END")
    tool("rocm-smi", f"echo 'WARNING: low-power state'; echo '{json.dumps(VRAM)}'")
    tool("amd-smi", "sleep 600")
    report = environment.collect(None, timeout_s=2)
    assert [gpus.Gpu(**card) for card in report["gpus"]] == [
        gpus.Gpu("Test Accelerator", "gfx942", 80, 201310208 * 1024, 3000)
    ]
    assert environment.conclude(report).warnings == ["amd-smi did not work: no answer within 2 s"]


def test_an_engine_that_fails_is_warned_of_and_an_absent_one_is_not(tool, tmp_path):
    tool("python", "echo broken >&2; exit 3")
    failing, absent = (environment.collect(str(tmp_path / "bin" / n)) for n in ("python", "none"))
    assert "engine did not work: exit status 3: broken" in environment.conclude(failing).warnings
    assert absent["tools"]["engine"] == "not found" and "engine" not in absent["broken_tools"]
    assert [environment.conclude(each).verdict for each in (failing, absent)] == [
        "not judged",
        "passed",
    ]
    blind = absent | {"engine": {"python": "3.12", "hip": "7.2"}, "gpus": []}
    assert environment.conclude(blind).verdict == "not judged"


@pytest.mark.parametrize("wrap", [lambda cards: cards, lambda cards: {"gpu_data": cards}])
def test_amd_smi_in_both_its_layouts(wrap):
    usage = {"total_vram": {"value": 2048, "unit": "MB"}, "used_vram": "N/A"}
    tool = next(tool for tool in gpus.TOOLS if "amd-smi metric" in tool.command)
    parsed = tool.parse(Output(json.dumps(wrap([{"mem_usage": usage}]))))
    assert parsed == [gpus.Gpu(total_bytes=2 << 30)]


def test_env_writes_both_files_without_secrets(tmp_path, monkeypatch, toy):
    monkeypatch.setenv("HF_TOKEN", "very-private")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:also-private@127.0.0.1:9")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    status, report = cli_json("env", toy)
    assert status == 0 and report["variables"]["VLLM_ROCM_USE_AITER"] == "1"
    assert {"what": "vLLM", "here": "0.32.0", "study": "0.20.1"} in report["differences"]
    for name in ("env_report.txt", "env_report.json"):
        text = (tmp_path / "env_report" / name).read_text()
        assert "HF_TOKEN" in text and "private" not in text


def test_the_images_interpreter_is_found_behind_our_own(toy, tmp_path, monkeypatch):
    path = [os.path.dirname(sys.executable), str(tmp_path / "engine")]  # noqa: PTH120
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    assert engines.find(Engine()) == str(tmp_path / "engine" / "python")


def test_a_package_in_the_table_is_asked_for_under_each_of_its_names(monkeypatch):
    monkeypatch.setitem(packages.DISTRIBUTIONS, "runner", ["no-such-package", "pytest"])
    assert packages.of(sys.executable)["runner"] == pytest.__version__
