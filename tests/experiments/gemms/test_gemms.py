"""AITER's tables and the tuning of GEMMs, with a fake tuner and the fake engine."""

import shutil
import sys
from pathlib import Path

import fake_trace
import pytest
from helpers import FAKES, cli, sets, spawned, wait_for
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.base import files, processes
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import gemms
from dsv4lab.experiments.gemms import clock, shapes, tuner, verifying
from dsv4lab.experiments.points.contest import Audited, Contest
from dsv4lab.experiments.points.point import Point
from dsv4lab.frames import to_rows
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import launch, patching
from dsv4lab.tools import traces
from dsv4lab.verdicts import Check

HEAD = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n"
ROW = "gfx942,304,16,512,512,ck,1,0,3.5,a8w8_blockscale_old,1,1,0.0\n"
OTHER_GPU = "gfx950,256,1,768,7168,ck,1,0,3.5,a8w8_blockscale_old,1,1,0.0\n"
SMALL_AUDIT = "audit={lengths: 2K, streams: 2, samples: 2, output_tokens: 64}"


@pytest.fixture
def with_aiter(tmp_path):
    """The settings of an engine that has AITER, with a table and a kernel built from it."""
    site = tmp_path / "site"
    for name, text in {
        "aiter/__init__.py": "",
        f"aiter/configs/{tables.NAMES[False]}.csv": HEAD + ROW + OTHER_GPU,
        "aiter/jit/module_gemm_a8w8_blockscale.so": "",
        "aiter/jit/module_rmsnorm.so": "",
        f"aiter_meta/{tuner.SCRIPT}": (FAKES / "fake_tuner.py").read_text(),
    }.items():
        files.write(site / name, text)
    python = tmp_path / "with_aiter"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{FAKES}:{site}" exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    return [
        f"engine.python={python}",
        "patches={gpu: gfx942, compute_units: 304, skip: all}",
        "load.rounds=1",
        "gates.repeats=1",
    ]


def line(m, n, k, table="/tmp/aiter_configs/a8w8_blockscale_tuned_gemm.csv"):
    return (
        f"[aiter] shape is M:{m}, N:{n}, K:{k}, not found tuned config in {table}, will use it!\n"
    )


@given(st.integers(1, 70_000), st.sampled_from([512, 8192]))
def test_the_row_that_is_tuned_serves_the_shape_that_was_missed(m, n):
    assert tables.covers({(tables.widest_m(m, n), n, 128)}, m, n, 128)
    assert not tables.covers({(tables.widest_m(m, n), n, 256)}, m, n, 128)


def test_shapes_from_logs_and_traces_are_joined_and_ranked_by_time(tmp_path):
    (log := tmp_path / "log").write_text(
        "".join(line(m, 4096, 4096) for m in range(513, 1025))
        + line(1, 4096, 4096, "a8w8_blockscale_bpreshuffle_tuned_gemm.csv")
        + line(9, 512, 512)
        + line(2, 64, 64, "/x/mine.csv")
        + line(3, 3, 3, "bf16_tuned_gemm.csv")
        + line(3, 3, 3, "a4w4_blockscale_tuned_gemm.csv")
    )
    logged, others = shapes.in_logs([log], {"mine.csv": True})
    assert (len(logged), others) == (515, 2)
    trace = traces.read(fake_trace.as_vllm_writes(tmp_path))
    known = {False: tables.parse(HEAD + ROW, ""), True: []}
    rows = shapes.ranked(profile.load("cpu", ["load.output_tokens=256"]), logged, [trace], known)
    assert [(*map(row.get, GemmShape._fields), row["basis"], row["serves"]) for row in rows][
        :3
    ] == [
        (True, 1, 4096, 4096, "estimate", 1),
        (False, 1024, 4096, 4096, "estimate", 512),
        (False, 8, 768, 7168, "trace", 1),
    ]
    assert len(rows) == 4 and rows[2]["ms"] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + OTHER_GPU, "is for gfx950, not gfx942"),
        (HEAD + ROW.replace("304", "80"), "tuned for 80 compute units, and this GPU has 304"),
        (HEAD + OTHER_GPU.replace("256", "304") + ROW.replace("304", "80"), "tuned for 80"),
        ("M,N,K\n1,2,3\n", "no cu_num column"),
        (HEAD, "has no rows"),
        (HEAD + ROW + "gfx942,304,1,2", "row 2"),
        (HEAD + ROW.replace("304", "304.0"), "row 1, needs whole numbers"),
        (HEAD + ROW.replace("a8w8_blockscale_old", ""), "row 1, needs whole numbers and a name"),
        (HEAD + ROW.replace("a8w8", "a4w4"), "not for the block-scaled FP8 GEMM"),
    ],
)
def test_a_table_that_cannot_help_this_gpu_is_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        tables.read([str(tmp_path / "t.csv")], "gfx942", 304)


def test_a_profile_names_its_tables_and_aiter_builds_for_them_in_the_overlay(
    lab_for, with_aiter, tmp_path
):
    (tmp_path / "a.csv").write_text((HEAD + ROW + "\n").replace(",", ", "), "utf-8-sig")
    (tmp_path / "b.csv").write_text(HEAD + ROW.replace("_old", "_bpreshuffle_new"))
    named = f"patches.gemm_tables={tmp_path}/a.csv,{tmp_path}/b.csv"
    loaded = lab_for(*with_aiter, named).profile
    overlay, env = patching.build(loaded).path, launch.command(loaded, "python").env
    assert Path(env[tables.VARIABLES[False]]).read_text() == HEAD + ROW
    assert "bpreshuffle_new" in Path(env[tables.VARIABLES[True]]).read_text()
    assert [path.name for path in overlay.glob("aiter/jit/*.so")] == ["module_rmsnorm.so"]
    assert len(list(tmp_path.glob("site/aiter/jit/*.so"))) == 2


def wanted(*widths):
    return [GemmShape(False, 1, n, 128)._asdict() for n in widths]


@pytest.mark.parametrize("fault", ["slow", "crash"])
def test_the_tuner_goes_on_from_where_it_was_stopped(
    lab_for, with_aiter, tmp_path, monkeypatch, fault
):
    lab, missing = lab_for(*with_aiter, stage="gemms"), wanted(64, 13, 17, 256)
    monkeypatch.setenv("FAKE_TUNER", fault)
    if fault == "crash":
        with pytest.raises(Failed, match="invalid device function"):
            gemms.tune(lab, missing)
    else:
        hurried = lab.at({"gemms.budget_s": 0.1})
        assert list(gemms.tune(hurried, missing).result) == ["tuned", *["out of time"] * 3]
    wait_for(lambda: not spawned())
    monkeypatch.delenv("FAKE_TUNER")
    for _ in range(2):
        tuned = gemms.tune(lab, missing)
        assert list(tuned.result) == ["tuned", "no kernel", "no kernel", "tuned"]
    assert [len(call.split()) for call in (tmp_path / "tuned").read_text().splitlines()] == [4, 3]
    (path,) = gemms.write(lab, tuned)
    assert [row["N"] for row in tables.parse(Path(path).read_text(), "")] == ["512", "64", "256"]


def of_both_kinds():
    return [GemmShape(preshuffled, 1, 64, 128)._asdict() for preshuffled in (False, True)]


def test_only_the_preshuffled_kind_is_tuned_with_the_assembly_kernels(lab_for, with_aiter):
    tuned = gemms.tune(lab_for(*with_aiter, stage="gemms"), of_both_kinds())
    assert list(gemms.listing(tuned).preshuffled) == [False, True]
    assert [row["libtype"] for row in tuned.row] == ["ck", "asm"]


def test_a_tuner_without_assembly_kernels_is_not_asked_for_all(tmp_path):
    source = (FAKES / "fake_tuner.py").read_text()
    files.write(tmp_path / tuner.SCRIPT, source.replace('"asm"', '"other"'))
    argv = tuner.Aiter(tmp_path / "aiter", "python", {}).command(True, 0.05, 60)
    assert argv[argv.index("--libtype") + 1] == "both"


def test_a_build_that_is_longer_than_the_budget_and_a_shapes_limit_still_gives_rows(
    lab_for, with_aiter, monkeypatch
):
    monkeypatch.setenv("FAKE_BUILD_S", "1")
    monkeypatch.setattr(clock, "SHAPE_TIMEOUT_S", 0.5)
    lab = lab_for(*with_aiter, "gemms.budget_s=0.2", stage="gemms")
    assert list(gemms.tune(lab, of_both_kinds()).result) == ["tuned", "tuned"]


def test_a_build_that_never_ends_is_stopped(lab_for, with_aiter, monkeypatch):
    monkeypatch.setenv("FAKE_BUILD_S", "3600")
    lab = lab_for(*with_aiter, "gemms.build_timeout_s=3", stage="gemms")
    with pytest.raises(Failed, match=r"its build within 3 s.*gemms\.build_timeout_s"):
        gemms.tune(lab, wanted(64))
    assert not lab.run.records.of("gemm")
    assert wait_for(lambda: not spawned())


@pytest.mark.parametrize(
    ("widths", "results"),
    [
        ((64, 13, 19, 256), ["tuned", "no kernel", "timed out", "tuned"]),
        pytest.param((19, 256), ["timed out", "tuned"], marks=pytest.mark.slow),
    ],
)
def test_a_shape_that_hangs_is_passed_over_and_retried_by_the_next_run(
    lab_for, with_aiter, tmp_path, monkeypatch, widths, results
):
    monkeypatch.setenv("FAKE_HUNG_N", "19")
    monkeypatch.setattr(clock, "SHAPE_TIMEOUT_S", 3)
    lab = lab_for(*with_aiter, "gemms.build_timeout_s=3", stage="gemms")
    missing = wanted(*widths)
    tuned = gemms.tune(lab, missing)
    assert list(tuned.result) == results
    conclusion = gemms.conclude(lab, missing, tuned, None)
    assert conclusion.verdict == "not judged" and "the tuner hung: 1" in conclusion.gaps()[-1]

    monkeypatch.delenv("FAKE_HUNG_N")
    assert gemms.tune(lab, missing).result[widths.index(19)] == "tuned"
    assert (tmp_path / "tuned").read_text().splitlines()[-1] == "1,19,128"


def test_rows_for_another_gpu_than_the_profiles_are_refused(lab_for, with_aiter, monkeypatch):
    monkeypatch.setenv("FAKE_TUNER", "other_gpu")
    with pytest.raises(BadInput, match="tuned for 80 compute units"):
        gemms.tune(lab_for(*with_aiter, stage="gemms"), wanted(64))


def test_the_tuner_and_its_children_end_with_the_workbench(tmp_path):
    child = "import pathlib; from dsv4lab.base.children import run_logged\n"
    child += f"run_logged(['sh', '-c', 'sleep 900 & sleep 900'], pathlib.Path('{tmp_path}/log'))"
    parent = processes.start([sys.executable, "-c", child])
    wait_for(lambda: sum(process.name() == "sleep" for process in spawned()) == 2)
    parent.kill()
    parent.wait()
    assert wait_for(lambda: not spawned())


@pytest.mark.needs("audit")
@pytest.mark.parametrize(
    ("engine", "verdict"),
    [
        ("{FAKE_LOAD_S: 0, FAKE_TUNED_LOAD_S: 0.5}", "did not confirm"),
        pytest.param(
            "{FAKE_LOAD_S: 0.5, FAKE_TUNED_LOAD_S: 0.1, FAKE_FAULT: wrong_when_tuned}",
            "audit: ",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_table_that_is_slower_or_wrong_is_not_kept(lab_for, with_aiter, engine, verdict):
    lab = lab_for(*with_aiter, SMALL_AUDIT, f"engine.env={engine}", stage="gemms")
    missing = gemms.collect(lab)
    tuned = gemms.tune(lab, missing)
    assert [(row["m"], row["n"]) for row in to_rows(missing)] == [(1, 768)]
    conclusion = gemms.conclude(lab, missing, tuned, gemms.verify(lab, tuned))
    assert "not kept" in conclusion.lines[0] and verdict in conclusion.lines[0]
    assert conclusion.verdict == ("failed" if "audit" in verdict else "passed")
    assert not (lab.run.path / "gemms.yaml").exists()


def test_a_faster_table_whose_audit_was_not_judged_is_not_kept(lab_for):
    lab = lab_for(stage="gemms")
    tuned = [{"result": "tuned"}]
    points = [Point(lab, verifying.WITHOUT), Point(lab, verifying.WITH)]
    contest = Contest(points, verifying.rules(lab.profile))
    old, new = contest.contenders
    old.levels = [{"output_throughput": 1}] * 3
    new.levels = [{"output_throughput": 2}] * 3
    new.audit = Audited(Check.not_made("the audit", "The load did not hold."))
    contest.scores = {old.name: [0, 0, 0.01], new.name: [0.7, 0.7, 0.71]}
    contest.winner = new
    conclusion = gemms.conclude(lab, tuned, tuned, contest)
    assert contest.confirmed and conclusion.verdict == "not judged"
    assert not conclusion.facts["kept"] and not (lab.run.path / "gemms.yaml").exists()
    assert gemms.conclude(lab, [], [], None).verdict == "skipped"


@pytest.mark.slow
@pytest.mark.needs("audit", "profiling")
def test_the_notebook_keeps_a_faster_table_as_a_profile_that_can_be_moved(
    toy, with_aiter, tmp_path
):
    faster = "engine.env={FAKE_LOAD_S: 0.5, FAKE_TUNED_LOAD_S: 0.1}"
    done = cli("run", toy, "--only", "profiling,gemms", *sets(*with_aiter, SMALL_AUDIT, faster))
    assert done.returncode == 0 and "The table is kept" in done.stdout, done.stdout
    (run,) = every_run()
    assert Results(run, "gemms").fact("kept") and spawned() == []
    moved = shutil.move(run.path, tmp_path / "moved")
    (table,) = profile.load(Path(moved, "gemms.yaml")).patches.gemm_tables
    assert [row["M"] for row in tables.parse(Path(table).read_text(), "")] == ["16", "8", "1"]
