"""The tryout of the Triton kernels and what it switches on, with a fake GPU and the fake engine."""

# ruff: noqa: F811

import json
import signal
import subprocess

import pytest
from fake_gpu import AGENT, GEMM, ROUTER, gpu  # noqa: F401
from helpers import BIN, cli, cli_json, sets, spawned, wait_for

from dsv4lab import experiments
from dsv4lab.base import files, language, privacy
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import fast_kernels
from dsv4lab.experiments.fast_kernels import confirming, timing
from dsv4lab.patches import assessment, fast, tryouts
from dsv4lab.report import export
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, fitting, patching

ASK_THE_CANARY = confirming.ask_the_canary


@pytest.fixture
def confirmed(monkeypatch):
    """The canary passes at once, with no server, for a test whose subject it is not."""

    def pass_it(profile, tryout, command):
        tryout.canary = True
        tryout.save()

    monkeypatch.setattr(confirming, "obstacle", lambda: None)
    monkeypatch.setattr(confirming, "ask_the_canary", pass_it)


def choose(profile, again=False):
    return fast_kernels.choose(fitting.load(profile), again)


def in_use(profile, *settings):
    """Whether a new run of the profile would have the kernels."""
    return patching.plan(fitting.load(profile, list(settings))).built.get(fast.ID) == "ours"


def is_listed_as_built(profile):
    """Like `in_use`, as a fresh process sees it."""
    rows = cli_json("patch", "status", profile)[1]["patches"]
    return next(row["built"] for row in rows if row["id"] == fast.ID) == "ours"


def tried(tmp_path):
    return (tmp_path / "tried").read_text().splitlines()


@pytest.mark.needs("canary")
def test_a_kernel_is_on_only_at_the_sizes_where_it_won(gpu, tmp_path, monkeypatch):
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
    assert is_listed_as_built(gpu)
    assert "1 of 2 kernels are right and faster on MI300X" in cli("fast-kernels", gpu).stdout
    assert len(tried(tmp_path)) == 6 and len(every_run()) == 1  # nothing was asked again


def test_the_kernels_are_on_only_on_the_stack_where_they_won(gpu, confirmed, tmp_path):
    named = f"patches.kernels={choose(gpu).name}"
    assert in_use(gpu)
    assert not in_use(gpu, "patches.skip=fast_kernels")
    assert not in_use(gpu, "patches.skip=all", named)

    cli("patch", "edit", GEMM.file, gpu, "--out", tmp_path / "mine")
    copy = tmp_path / "mine" / GEMM.path
    assert "_dsv4lab_fast" not in copy.read_text()
    copy.write_text(copy.read_text().replace("...", "return x"))
    assert not in_use(gpu, f"patches.files={tmp_path / 'mine'}")
    assert not in_use(gpu, "engine.env.VLLM_ROCM_USE_AITER=1")
    assert not in_use(gpu, "engine.flags.tensor-parallel-size=2")
    files.write(tmp_path / "agent", AGENT.format("MI308X"))
    assert not is_listed_as_built(gpu)
    assert "The kernels are off: the trial" in cli("patch", "status", gpu, *sets(named)).stdout


@pytest.mark.needs("canary")
def test_a_failed_canary_leaves_every_kernel_off(gpu, confirmed, monkeypatch):
    choose(gpu)
    assert in_use(gpu)
    monkeypatch.setattr(confirming, "ask_the_canary", ASK_THE_CANARY)
    done = cli("fast-kernels", gpu, "--again", *sets("engine.env.FAKE_CANARY=decode"))
    assert done.returncode == 1 and "all stay off" in done.stdout and "decoding" in done.stdout
    assert "fast_kernels" in done.stdout and "template" not in done.stdout
    failed = every_run()[-1].profile.patches.kernels
    assert not in_use(gpu) and not in_use(gpu, f"patches.kernels={failed}")


@pytest.mark.needs("canary")
def test_a_canary_with_no_verdict_switches_nothing_on_and_is_asked_again(gpu, request):
    code, found = cli_json("fast-kernels", gpu, *sets("engine.env.FAKE_CANARY=silent"))
    assert (code, found["on"], found["canary"]) == (3, [], None) and not in_use(gpu)
    request.getfixturevalue("confirmed")
    assert choose(gpu).name == found["trial"] and in_use(gpu)


def test_without_the_canary_nothing_is_tried_or_switched_on(gpu, tmp_path, monkeypatch):
    loaded = fitting.load(gpu)
    others = {name: each for name, each in experiments.every().items() if name != "canary"}
    monkeypatch.setattr(experiments, "every", lambda *own: others)
    assert "canary is not installed" in fast_kernels.obstacle(loaded)
    with pytest.raises(BadInput, match="canary is not installed"):
        fast_kernels.choose(loaded)
    assert not (tmp_path / "tried").exists() and not in_use(gpu)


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
def test_a_tryout_passes_only_if_every_size_was_judged(statuses, verdict):
    sizes = zip(fast.KERNELS["router"]["sizes"], statuses, strict=False)
    rows = [tryouts.Row(kernel="router", tokens=tokens, status=status) for tokens, status in sizes]
    tryout = tryouts.Tryout(stack={"gpu": "MI300X", "emulated": None}, created="", rows=rows)
    assert fast_kernels.conclude(tryout).verdict == verdict


def test_a_kernel_that_crashes_or_hangs_costs_no_other_its_result(gpu, confirmed, monkeypatch):
    fates = {"compressor_gemm@8": "crash", "compressor_gemm@8192": "hang"}
    monkeypatch.setenv("FAKE_TRIAL", json.dumps(fates))
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    monkeypatch.setattr(timing, "SILENCE_S", 3)
    tryout = choose(gpu)
    assert [row.status for row in tryout.rows] == ["crashed", "on", "crashed", "on", "on", "on"]
    assert "Memory access fault" in tryout.rows[0].reason and tryout.rows[2].reason == "it hung"
    assert list(tryout.tiles()) == ["router"] and spawned() == []
    assert not any(token in path.read_text() for path in tryouts.folder().iterdir())
    assert set(fast_kernels.table(tryout)) <= set(language.chinese())


def test_an_interrupted_tryout_goes_on_and_is_not_used_before_its_end(gpu, confirmed, tmp_path):
    tryout = choose(gpu)
    tryout.model_copy(update={"rows": tryout.rows[:4], "canary": None}).save()
    assert not in_use(gpu)
    named = patching.plan(fitting.load(gpu, {"patches.kernels": tryout.name}))
    assert "have not passed the canary yet" in assessment.remarks(named)[-1]
    assert fast_kernels.conclude(choose(gpu)).verdict == "passed" and in_use(gpu)
    assert tried(tmp_path)[6:] == ["router 256", "router 8192"]


@pytest.mark.parametrize(("fate", "on"), [("unlike", False), ("wrong", False), ("failed", True)])
def test_what_one_size_says_of_the_others(fate, on):
    rows = [
        tryouts.Row(kernel="router", tokens=n, status=s, tile={}) for n, s in ((8, "on"), (9, fate))
    ]
    assert tryouts.Tryout(stack={}, created="", rows=rows).tiles() == (
        {"router": {8: {}, 9: None}} if on else {}
    )


@pytest.mark.needs("canary")
def test_ctrl_c_keeps_the_rows_and_leaves_no_secret_in_the_log(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_TRIAL", '{"router@8": "hang"}')
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    with subprocess.Popen(
        [BIN / "dsv4lab", "fast-kernels", gpu], stdout=subprocess.PIPE
    ) as process:
        folder = tryouts.folder()
        wait_for(lambda: any(privacy.MASK in log.read_text() for log in folder.glob("*.log")))
        wait_for(
            lambda: any(p.read_text().count('"on"') == 3 for p in tryouts.folder().glob("*.json"))
        )
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not any(token in path.read_text() for path in tryouts.folder().iterdir())
    wait_for(lambda: spawned() == [])


def test_a_busy_gpu_is_refused(gpu, confirmed, monkeypatch):
    monkeypatch.setattr(engines, "gpu_memory", lambda engine: [(170 << 30, 192 << 30)])
    with pytest.raises(Failed, match="GPU to itself"):
        choose(gpu)


def test_a_tryout_that_cannot_start_says_why_and_keeps_the_earlier_one(gpu, confirmed, monkeypatch):
    choose(gpu)
    monkeypatch.setenv("FAKE_TRIAL", '{"start": 1}')
    with pytest.raises(Failed, match="libamdhip64"):
        choose(gpu, again=True)
    assert in_use(gpu)


def test_an_export_has_the_kernels_and_needs_the_software_of_their_trial(
    gpu, confirmed, tmp_path, monkeypatch
):
    files.write(
        tmp_path / "more" / "triton-3.7.1.dist-info/METADATA", "Name: triton\nVersion: 3.7.1"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "more"))
    patching.forget()
    choose(gpu)
    folder = export.write(gpu, tmp_path / "made", force=True).folder
    patch = (folder / "stack.patch").read_text()
    assert f"+{GEMM.target} = _dsv4lab_fast.instead(" in patch and "_dsv4lab/fast/mhc.py" in patch
    assert "require_version 3.7.1 triton" in (folder / "start.sh").read_text()


def test_a_damaged_or_missing_tryout_is_named(gpu, confirmed):
    tryout = choose(gpu)
    loaded, path = fitting.load(gpu), tryouts.folder() / f"{tryout.name}.json"
    path.write_text('{"stack": {}, "created": "", "rows": [{"kernel": "router"}]}')
    with pytest.raises(BadInput, match=rf"{path.name} is not a trial.*rows.0.tokens"):
        fitting.load(gpu)
    path.unlink()
    survey = patching.plan(loaded)
    assert fast.ID not in survey.built and "The kernels are off" in assessment.remarks(survey)[-1]


@pytest.mark.parametrize(
    ("name", "reason"), [("mini", "for vLLM"), ("cpu", "AMD GPU"), ("endpoint", "someone else")]
)
def test_a_profile_with_no_place_for_the_kernels_is_refused(name, reason):
    done = cli("fast-kernels", name)
    assert done.returncode == 2 and reason in done.stderr


@pytest.mark.slow
@pytest.mark.needs("canary", "profiling")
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
