"""The profiling's conclusion, on a trace from a file. tests/tools/test_traces.py captures one."""

import importlib.util
from types import SimpleNamespace

import fake_trace

from dsv4lab.experiments import profiling
from dsv4lab.experiments.profiling import concluding
from dsv4lab.patches import catalogue
from dsv4lab.tools.traces.rules import Rules


def test_the_patches_of_each_path_exist_and_so_does_the_path():
    assert concluding.PATCHES_OF_PATH.keys() <= set(Rules().paths)
    assert set().union(*concluding.PATCHES_OF_PATH.values()) <= catalogue.patches().keys()


def test_the_servers_patches_for_the_largest_path_are_named(lab_for, monkeypatch):
    lab = lab_for(stage="profiling")
    fake_trace.as_vllm_writes(lab.run.path / "trace")
    records = {"prefill": {"trace": "trace", "outcome": "done"}}
    survey = SimpleNamespace(built={"mhc_fallback": "ours", "sparse_decode_fallback": "ours"})
    monkeypatch.setattr(concluding.patching, "plan", lambda profile: survey)
    conclusion = profiling.conclude(lab, records, profiling.read(lab, records))
    assert "prefill: This server runs with: sparse_decode_fallback." in conclusion.lines


def test_the_tryout_is_left_out_where_the_fast_kernels_are_removed(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert profiling.try_fast_kernels(None) is None
    assert "not installed" in capsys.readouterr().out
