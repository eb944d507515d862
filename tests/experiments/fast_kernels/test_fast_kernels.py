"""The trial of the Triton kernels and what it switches on, with a fake GPU and the fake engine."""

# ruff: noqa: F811

import json
import signal
import subprocess

import pytest
from fake_gpu import AGENT, GEMM, ROUTER, gpu  # noqa: F401
from helpers import BIN, cli, cli_json, sets, spawned, wait_for

from dsv4lab.base import files, language
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import fast_kernels
from dsv4lab.patches import fast, status
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import fitting, patching


def in_use(profile, *arguments):
    """Whether a new run of the profile would have the kernels, as a fresh process sees it."""
    rows = cli_json("patch", "status", profile, *arguments)[1]["patches"]
    return next(row["built"] for row in rows if row["id"] == fast.ID) == "ours"


def tried(tmp_path):
    return (tmp_path / "tried").read_text().splitlines()


def test_a_kernel_is_on_only_at_the_sizes_where_it_won_and_only_on_this_stack(
    gpu, tmp_path, monkeypatch
):
    assert not in_use(gpu)
    monkeypatch.setenv("FAKE_TRIAL", '{"compressor_gemm@8": "slower", "router@256": "wrong"}')
    code, found = cli_json("fast-kernels", gpu)
    assert (code, found["on"], found["canary"]) == (0, ["compressor_gemm"], True)
    assert found["warnings"][-1] == "router differs from its reference on this GPU, and is off."
    assert found["warnings"][0].startswith("Canary: Not covered: the real widths")
    (asked,) = every_run()
    assert asked.profile.patches.kernels == found["trial"] and asked.records.of("canary")
    survey = patching.plan(fitting.load(gpu))
    assert "{8: None, 256: {'TOKENS': 128" in survey.files[GEMM.path].decode()
    assert ROUTER.path not in survey.files and patching.is_built(survey) and spawned() == []
    assert in_use(gpu) and not in_use(gpu, *sets("patches.skip=fast_kernels"))
    assert "1 of 2 kernels are right and faster on MI300X" in cli("fast-kernels", gpu).stdout
    assert len(tried(tmp_path)) == 6 and len(every_run()) == 1  # nothing was asked again

    cli("patch", "edit", GEMM.file, gpu, "--out", tmp_path / "mine")
    copy = tmp_path / "mine" / GEMM.path
    assert "_dsv4lab_fast" not in copy.read_text()
    copy.write_text(copy.read_text().replace("...", "return x"))
    assert not in_use(gpu, *sets(f"patches.files={tmp_path / 'mine'}"))
    assert not in_use(gpu, *sets("engine.env.VLLM_ROCM_USE_AITER=1"))
    assert not in_use(gpu, *sets("engine.flags.tensor-parallel-size=2"))
    files.write(tmp_path / "agent", AGENT.format("MI308X"))
    assert not in_use(gpu)
    said = cli("patch", "status", gpu, *sets(f"patches.kernels={found['trial']}")).stdout
    assert f"The kernels are off: the trial {found['trial']}" in said


def test_a_failed_canary_leaves_every_kernel_off(gpu):
    assert cli("fast-kernels", gpu).returncode == 0 and in_use(gpu)
    done = cli("fast-kernels", gpu, "--again", *sets("engine.env.FAKE_CANARY=decode"))
    assert done.returncode == 1 and "all stay off" in done.stdout and "decoding" in done.stdout
    assert "fast_kernels" in done.stdout and "template" not in done.stdout
    failed = every_run()[-1].profile.patches.kernels
    assert not in_use(gpu) and not in_use(gpu, *sets(f"patches.kernels={failed}"))


def test_a_canary_with_no_verdict_switches_nothing_on_and_is_asked_again(gpu):
    code, found = cli_json("fast-kernels", gpu, *sets("engine.env.FAKE_CANARY=silent"))
    assert (code, found["on"], found["canary"]) == (3, [], None) and not in_use(gpu)
    assert cli("fast-kernels", gpu).returncode == 0 and in_use(gpu)


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        (["slower", "wrong", "crashed"], "passed"),
        (["slower", "slower", "failed"], "not judged"),
        (["slower", "slower"], "not judged"),
        (["unlike"] * 3, "not judged"),
        ([], "skipped"),
    ],
)
def test_a_trial_passes_only_if_every_size_was_judged(statuses, verdict):
    sizes = zip(fast.KERNELS["router"]["sizes"], statuses, strict=False)
    rows = [fast.Row(kernel="router", tokens=tokens, status=status) for tokens, status in sizes]
    trial = fast.Trial(stack={"gpu": "MI300X", "emulated": None}, created="", rows=rows)
    assert fast_kernels.conclude(trial).verdict == verdict


def test_a_kernel_that_crashes_or_hangs_costs_no_other_its_result(gpu, tmp_path, monkeypatch):
    fates = {"compressor_gemm@8": "crash", "compressor_gemm@8192": "hang"}
    monkeypatch.setenv("FAKE_TRIAL", json.dumps(fates))
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    monkeypatch.setattr(fast_kernels, "SILENCE_S", 5)
    trial = fast_kernels.choose(fitting.load(gpu))
    assert [row.status for row in trial.rows] == ["crashed", "on", "crashed", "on", "on", "on"]
    assert "Memory access fault" in trial.rows[0].reason and trial.rows[2].reason == "it hung"
    assert list(trial.tiles()) == ["router"] and spawned() == []
    assert not any(token in path.read_text() for path in fast.folder().iterdir())
    assert set(fast_kernels.table(trial)) <= set(language.chinese())


def test_an_interrupted_trial_goes_on_and_is_not_used_before_its_end(gpu, tmp_path):
    trial = fast_kernels.choose(fitting.load(gpu))
    trial.model_copy(update={"rows": trial.rows[:4], "canary": None}).save()
    assert not in_use(gpu)
    named = cli("patch", "status", gpu, *sets(f"patches.kernels={trial.name}"))
    assert "have not passed the canary yet" in named.stdout
    assert cli("fast-kernels", gpu).returncode == 0 and in_use(gpu)
    assert tried(tmp_path)[6:] == ["router 256", "router 8192"]


@pytest.mark.parametrize(("fate", "on"), [("unlike", False), ("wrong", False), ("failed", True)])
def test_what_one_size_says_of_the_others(fate, on):
    rows = [
        fast.Row(kernel="router", tokens=n, status=s, tile={}) for n, s in ((8, "on"), (9, fate))
    ]
    assert fast.Trial(stack={}, created="", rows=rows).tiles() == (
        {"router": {8: {}, 9: None}} if on else {}
    )


def test_ctrl_c_keeps_the_rows_and_leaves_no_key_in_the_log(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_TRIAL", '{"router@8": "hang"}')
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    with subprocess.Popen(
        [BIN / "dsv4lab", "fast-kernels", gpu], stdout=subprocess.PIPE
    ) as process:
        wait_for(lambda: any(token in log.read_text() for log in fast.folder().glob("*.log")))
        wait_for(
            lambda: any(p.read_text().count('"on"') == 3 for p in fast.folder().glob("*.json"))
        )
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not any(token in path.read_text() for path in fast.folder().iterdir())
    wait_for(lambda: spawned() == [])


def test_a_busy_gpu_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(fast_kernels.engines, "gpu_memory", lambda engine: [(170 << 30, 192 << 30)])
    with pytest.raises(Failed, match="GPU to itself"):
        fast_kernels.choose(fitting.load(gpu))


def test_a_trial_that_cannot_start_says_why_and_keeps_the_earlier_one(gpu, monkeypatch):
    cli("fast-kernels", gpu)
    monkeypatch.setenv("FAKE_TRIAL", '{"start": 1}')
    done = cli("fast-kernels", gpu, "--again")
    assert done.returncode == 1 and "libamdhip64" in done.stderr and in_use(gpu)


def test_a_damaged_or_missing_trial_is_named(gpu):
    trial = fast_kernels.choose(fitting.load(gpu))
    loaded, path = fitting.load(gpu), fast.folder() / f"{trial.name}.json"
    path.write_text('{"stack": {}, "created": "", "rows": [{"kernel": "router"}]}')
    with pytest.raises(BadInput, match=rf"{path.name} is not a trial.*rows.0.tokens"):
        fitting.load(gpu)
    path.unlink()
    survey = patching.plan(loaded)
    assert fast.ID not in survey.built and "The kernels are off" in status.remarks(survey)[-1]


@pytest.mark.parametrize(
    ("name", "reason"), [("mini", "for vLLM"), ("cpu", "AMD GPU"), ("endpoint", "someone else")]
)
def test_a_profile_with_no_place_for_the_kernels_is_refused(name, reason):
    done = cli("fast-kernels", name)
    assert done.returncode == 2 and reason in done.stderr


@pytest.mark.slow
def test_the_profiling_notebook_tries_them_and_its_run_goes_on_without(gpu, tmp_path):
    done = cli("run", gpu, "--only", "profiling,needle", *sets("profiling.tokens=512"))
    assert done.returncode == 0, done.stdout + done.stderr
    study, _ = every_run()
    assert Results(study, "profiling").fact("kernels")["on"] == ["compressor_gemm", "router"]
    assert cli("run", "--resume", study.name).returncode == 0 and not study.profile.patches.kernels
    cli("run", gpu, "--only", "needle")
    assert every_run()[-1].profile.patches.kernels
    page = (tmp_path / "outputs/site/runs" / study.name / "index.html").read_text()
    assert "2 of 2 kernels are right and faster on MI300X" in page
