"""The report's privacy and cache, bundles, and the installed package."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import zipfile

import matplotlib
import psutil
import pytest
from helpers import ROOT, answered, cli, cli_json, sets, snapshot, spare_port, wait_for
from uv import find_uv_bin

from dsv4lab import profile
from dsv4lab.base import files, folders, processes
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput
from dsv4lab.lab import Lab
from dsv4lab.patches.status import stored_files
from dsv4lab.report import bundle as packing
from dsv4lab.report import compare, documents, reproduction, site
from dsv4lab.runs import Run, every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import patching
from dsv4lab.server.snapshot import FILE as LAUNCHED
from dsv4lab.verdicts import Check


def test_keys_names_and_home_paths_are_left_out_of_a_site_and_a_bundle(monkeypatch, tmp_path):
    run = Run.create(profile.load("dsw", "model.dir=/home/mariko/weights"))
    said = "mariko ran /home/mariko/x and /root/y with very-private: the root cause"
    lab = Lab(run, run.profile, "launch")
    lab.table("notes", said, [{"said": said}])
    lab.conclude(said)
    monkeypatch.setenv("HF_TOKEN", "very-private")
    monkeypatch.setenv("LOGNAME", "deepseek")
    for folder in (site.build().parent, packing.write(run, tmp_path / "bundle")):
        everything = b"".join(snapshot(folder).values())
        assert b"user ran ~/x and ~/y with ***: the root cause" in everything
        assert b"user-ai" not in everything
        assert not any(word in everything for word in (b"mariko", b"/root/y", b"very-private"))


def test_a_gbk_log_is_readable_in_a_bundle_and_a_table_keeps_its_mark_for_excel(tmp_path):
    run = Run.create(profile.load("endpoint"))
    line = "错误：显存不足，无法分配缓存，请减小批处理大小后重试"
    files.write(run.path / "logs" / "server.log", f"starting\n{line}\n".encode("gbk"))
    Lab(run, run.profile, "mine").table("notes", "Notes", [{"note": line}])
    copy = packing.write(run, tmp_path / "bundle") / "runs" / run.name
    assert (copy / "logs" / "server.log").read_text("utf-8") == f"starting\n{line}\n"
    table = "stages/mine/table-notes.csv"
    assert (copy / table).read_bytes() == (run.path / table).read_bytes()


@pytest.mark.parametrize("filler_lines", [0, 40_000], ids=["whole", "cut"])
def test_a_gbk_log_is_readable_on_its_page(filler_lines, tmp_path):
    line = "错误：显存不足，无法分配缓存，请减小批处理大小后重试\n"
    files.write(tmp_path / "a.log", (line + "one more line\n" * filler_lines + line).encode("gbk"))
    html = documents.text_file(tmp_path / "a.log", Run.create(profile.load("endpoint")).scrubber())
    assert html.count(line) == 2 and ("left out here" in html) == bool(filler_lines)


def test_an_unchanged_run_is_not_rendered_again_and_a_partial_one_says_so():
    first, second = (Run.create(profile.load("mini")) for _ in range(2))
    for run in (first, second):
        Results(run, "environment").conclude(Conclusion([], checks=[Check.fact("it", True)]))
    folder = site.build().parent / "runs"
    pages = [folder / run.name / "index.html" for run in (first, second)]
    before = [page.stat().st_ino for page in pages], pages[0].stat().st_mtime_ns
    second.update_stage("needle", status="interrupted")
    site.build()
    assert (pages[0].stat().st_ino, pages[0].stat().st_mtime_ns) == (before[0][0], before[1])
    assert "badge partial" in pages[0].read_text() and "It did not finish" in pages[1].read_text()


@pytest.mark.needs("sweep", "negative", "tuning", "tool_calls")
def test_the_command_in_the_report_gives_the_same_profile():
    changes = [
        "engine.flags.enforce-eager=null",
        "needle.lengths=1K",
        "model.revision=0731",
        "model.served_name=a b",
        "negative_cases.kv_budget.set={engine.flags.block-size: 32}",
        "topk_sweep.arms.low={model.overrides.index_topk: 16}",
        "tuning.keys={index_topk: [16, 32], engine.flags.max-num-seqs: [1, 2]}",
        "tool_calls.speculation_toggle={engine.flags.block-size: 64}",
    ]
    run = Run.create(profile.load("cpu", changes))
    words = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {reproduction.command(run)}"], capture_output=True, text=True
    ).stdout.splitlines()
    assert profile.load(words[2], words[4::2]) == run.profile


@pytest.mark.slow
def test_a_bundle_runs_again_and_rebuilds_its_report_elsewhere(toy, tmp_path, monkeypatch):
    settings = sets(
        "patches.enable=load_marker", "model.overrides.index_topk=1024", "needle.seed=null"
    )
    files.write(tmp_path / "mine" / "chat.jinja", "{{ messages }}")
    files.write(tmp_path / "mine" / "rocm" / "lib" / "a.so", "")
    settings += sets(
        f"engine.flags.chat-template={tmp_path}/mine/chat.jinja",
        f"engine.env.LD_LIBRARY_PATH=/usr/lib:{tmp_path}/mine/rocm/lib",
        f"engine.env.PYTHONPATH={tmp_path}",
    )
    with monkeypatch.context() as shell:
        shell.setenv("HOME", str(tmp_path / "mine"))
        shell.setenv("VLLM_ROCM_USE_AITER", "1")
        assert cli("run", toy, "--only", "needle", *settings).returncode == 0
        (run,) = every_run()
        made = cli("bundle", run.name, "--out", tmp_path / "made")
    assert "`~/rocm/lib`, which is not in the bundle" in made.stdout
    bundle = (tmp_path / "made").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "mine")
    assert "0.32.0" in (bundle / "env_report.txt").read_text()
    with zipfile.ZipFile(next(bundle.glob("workbench/*.whl"))) as wheel:
        shipped = {f"dsv4lab_shipped/notebooks/{p.name}" for p in ROOT.glob("notebooks/*.ipynb")}
        assert shipped <= set(wheel.namelist())
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=bundle, check=True)
    assert {"scripts", "patches", "reports", "figures", "env_report.txt"} <= {
        p.name for p in bundle.iterdir()
    }
    assert not list(bundle.rglob("*.safetensors")) and list(bundle.glob("figures/*.svg"))
    env = {
        "MODEL_DIR": tmp_path / "weights",
        "PYTHON": tmp_path / "engine" / "python",
        "DSV4LAB_SERVER": (mark := secrets.token_hex(8)),
    }
    env = os.environ | env | {"PORT": str(spare_port()), "TMPDIR": tmp_path}
    env["HOME"] = home = tmp_path / "theirs"
    env["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # or it looks for every font again

    def script(name):
        return subprocess.run(bundle / "scripts" / name, env=env, capture_output=True).returncode

    def check():
        engine = sets(f"engine.python={env['PYTHON']}", f"model.dir={env['MODEL_DIR']}")
        return cli_json("check", bundle / "profile.yaml", *engine, env=env)

    assert (script("check_health.sh"), script("start_server.sh"), script("run.sh")) == (1, 2, 2)
    assert f"{home}/rocm/lib, which is not there" in str(check()[1]["problems"])
    (home / "rocm" / "lib").mkdir(parents=True)
    (template,) = bundle.glob("files/*/chat.jinja")
    wanted = {"LD_LIBRARY_PATH": f"/usr/lib:{home}/rocm/lib", "VLLM_ROCM_USE_AITER": "1"}
    status, answer = check()
    assert status == 0 and str(template) in answer["argv"]
    assert wanted.items() <= answer["env"].items()
    with subprocess.Popen(
        bundle / "scripts" / "start_server.sh", env=env, stderr=subprocess.PIPE
    ) as server:
        try:
            assert b"overlay loaded" in server.stderr.readline()
            wait_for(lambda: script("check_health.sh") == 0, 60)
            started = psutil.Process(server.pid)
            assert str(template) in started.cmdline()
            assert wanted.items() <= started.environ().items()
            assert (script("run_needles.sh"), script("rebuild_report.sh")) == (0, 0)
        finally:
            processes.end(mark, None, 1)
    assert (
        bundle / "outputs" / "rebuilt" / "runs" / run.name / "needle" / "figure-heatmap.svg"
    ).exists()
    monkeypatch.setenv("DSV4LAB_OUT", str(bundle / "outputs"))
    assert answered(every_run()[0]) == answered(run)
    template.unlink()
    assert check()[0] == 1


def test_a_run_with_no_patches_stage_knows_its_patches_or_is_not_bundled(lab_for, tmp_path):
    lab = lab_for("patches.enable=load_marker")
    lab.ask("Hi")
    lab.release()
    patched = stored_files(patching.plan(lab.profile))
    whole = Run.create(lab.profile, machine=lab.run.read()["machine"])
    weights = tmp_path / "weights"
    gone = weights.rename(tmp_path / "gone")
    assert patched and reproduction.overlay(lab.run) == patched
    Results(whole, "patches").conclude(Conclusion([], facts={"files": patched}))
    assert compare.changes(whole, lab.run) == []
    (lab.run.path / LAUNCHED).unlink()  # as an earlier release left it
    assert reproduction.overlay(lab.run) is None
    with pytest.raises(BadInput, match="did not store its patches"):
        packing.write(lab.run, tmp_path / "bundle")
    gone.rename(weights)
    assert reproduction.overlay(lab.run) == patched
    with lab.run.editing() as info:
        info["profile"]["patches"]["enable"] = []  # so they would now come out otherwise
    assert reproduction.overlay(Run(lab.run.path)) is None


@pytest.mark.slow
def test_a_bundle_with_a_pack_and_a_patch_replays_where_nothing_is_installed(toy, tmp_path, capsys):
    target = "/usr/lib/python3/site-packages/vllm/packed.py"
    service = {"image": "vllm:v0.32.0", "volumes": [f"./patches/packed.py:{target}"]}
    held = {"patches/packed.py": b"print('from the pack')\n"}
    held["compose.yaml"] = json.dumps({"services": {"inference": service}}).encode()
    for name, content in (held | {"SHA256SUMS": folders.checksums(held.items())}).items():
        files.write(tmp_path / "pack" / name, content)
    files.write(
        tmp_path / "mine.diff",
        "--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -0,0 +1 @@\n+import vllm.packed\n",
    )
    files.write(tmp_path / "filler.txt", "Some words of my own fill this prompt. " * 50)
    given = {"patches.pack": "pack", "patches.files": "mine.diff", "needle.text": "filler.txt"}
    settings = sets(*(f"{key}={tmp_path / name}" for key, name in given.items()))
    assert cli("run", toy, "--only", "patches,needle", *settings).returncode == 0
    (run,) = every_run()
    bundle = packing.write(run, tmp_path / "made").rename(tmp_path / "moved")
    for name in (*given.values(), "weights"):
        (tmp_path / name).rename(tmp_path / f"gone-{name}")
    # The wheel is installed without its dependencies, which this environment lends.
    (wheel,) = bundle.glob("workbench/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bundle / ".venv"], check=True)
    install = [find_uv_bin(), "pip", "install", "--no-deps", "--python", bundle / ".venv", wheel]
    subprocess.run(install, check=True)
    (packages,) = bundle.glob(".venv/lib/*/site-packages")
    lent = [folder for folder in sys.path if folder.endswith("site-packages")]
    (packages / "lent.pth").write_text("\n".join(lent))
    env = {"PYTHON": tmp_path / "engine" / "python", "MODEL_DIR": tmp_path / "gone-weights"}
    env = os.environ | env | {"PATH": "/usr/bin:/bin", "DSV4LAB_CACHE": tmp_path / "other-cache"}
    done = subprocess.run(bundle / "scripts" / "run.sh", env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Installing" not in done.stderr, done.stdout + done.stderr
    again = Run(next(bundle.glob("outputs/runs/*")))
    assert answered(again) == answered(run) and again.read()["workbench"] == run.read()["workbench"]
    assert "from the pack" in next(again.path.glob("logs/*.log")).read_text()
    for folder, name in (("params", "dsw.yaml"), ("env_report/reference", "dsw.json")):
        shipped = (packages / "dsv4lab_shipped" / folder / name).read_text()
        assert shipped == (ROOT / folder / name).read_text()
    assert run.read()["workbench"] in (bundle / "README.md").read_text()
    packing.write(run, tmp_path / "later")
    assert "`patches.pack` could not be copied" in capsys.readouterr().out


def test_the_kernel_is_registered_for_the_user_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    assert cli("kernel", "--widgets").returncode == 0
    spec = json.loads((tmp_path / "jupyter" / "kernels" / "dsv4lab" / "kernel.json").read_text())
    assert spec["argv"][0].startswith(sys.prefix)
    assert (
        tmp_path / "jupyter" / "labextensions" / "@jupyter-widgets" / "jupyterlab-manager"
    ).is_dir()


@pytest.mark.slow
@pytest.mark.engine
def test_installed_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*argv, cwd=tmp_path):
        env = {k: v for k, v in os.environ.items() if k not in ("REPRO_DIR", "VIRTUAL_ENV")}
        done = subprocess.run(
            list(map(str, argv)), cwd=cwd, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    uv, source = find_uv_bin(), tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__"))
    for words in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit -m all",
    ):
        run("git", *words.split(), cwd=source)
    run(uv, "build", "--wheel", "--out-dir", tmp_path, source)
    run(
        uv,
        "export",
        "--frozen",
        "--no-dev",
        "--no-emit-project",
        "--no-hashes",
        "-o",
        tmp_path / "pins.txt",
        cwd=source,
    )
    run(uv, "venv", "--python", sys.executable, "env")
    install, command = (
        (uv, "pip", "install", "--python", "env", "--compile-bytecode"),
        tmp_path / "env" / "bin" / "dsv4lab",
    )
    run(*install, "-c", "pins.txt", next(tmp_path.glob("*.whl")))
    run(command, "init", "first")
    needles = ("--only", "needle,report", "--set", "needle.lengths=512")
    run(command, "run", "mini", *needles, cwd=tmp_path / "first")
    assert "needles 3/3" in (tmp_path / "first" / "outputs" / "site" / "index.html").read_text()
    run(*install, "--no-deps", "--reinstall", f"git+file://{source}")
    shutil.rmtree(source)
    run(command, "init", "second")
    run(command, "run", "mini", "--only", "runtime_tree", cwd=tmp_path / "second")
    assert snapshot(tmp_path / "second" / "notebooks") == snapshot(tmp_path / "first" / "notebooks")
