"""An exported stack, started by its own script. No container is built."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import wheels
import yaml
from helpers import FAKES, cli, cli_json, sets, snapshot, spare_port, wait_for, write_model
from hypothesis import given, settings
from hypothesis import strategies as st
from packs import MOE, write_pack

from dsv4lab import profile
from dsv4lab.base import files, processes
from dsv4lab.client.endpoint import connect
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.patches import building
from dsv4lab.report import export
from dsv4lab.server import launcher, patching, standalone

TABLE = "gfx,cu_num,M,N,K,kernelName\ngfx942,304,1,768,7168,a\n"
MARKING = "--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -0,0 +1 @@\n+print('my diff')\n"


def interpreter(tmp_path, site):
    """A Python that has the packages in `site`, and none of the workbench's."""
    python = tmp_path / "their bin" / "python"
    real = os.path.realpath(shutil.which("python3"))
    files.write(python, f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{site}" exec "{real}" -S "$@"\n')
    python.chmod(0o755)
    return python


def shell_of(tmp_path, python, **more):
    given = {"PYTHON": python, "MODEL_DIR": tmp_path / "weights", "HOME": tmp_path / "their home"}
    return {"PATH": "/usr/bin:/bin"} | given | more


def start(folder, env, *words):
    argv = [folder / "start.sh", *words]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120)


def overlay_in(tmp_path):
    (overlay,) = (tmp_path / "their home").glob(".cache/vllm-stacks/overlay-*")
    return overlay


def real_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextlib.contextmanager
def serving(folder, env, log):
    """Yields the server of an exported stack, and its process."""
    mark = secrets.token_hex(8)
    port = spare_port()
    env = env | processes.marked(mark) | {"PORT": str(port)}
    with log.open("w") as output:
        process = subprocess.Popen(folder / "start.sh", env=env, stdout=output, stderr=output)

    def endpoint():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(Failed):
            return connect(f"http://127.0.0.1:{port}")

    try:
        yield wait_for(endpoint), psutil.Process(process.pid)
    finally:
        processes.end(mark, None, 1)
        process.wait()


@pytest.fixture
def site(tmp_path):
    """A copy of the fake engine's packages, with an AITER that has built a kernel."""
    folder = shutil.copytree(FAKES, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "jit/build/a/b.py", "jit/module_gemm_a8w8_blockscale.so"):
        files.write(folder / "aiter" / name, "")
    return folder


@pytest.fixture
def mine(toy, site, tmp_path):
    """A profile on that engine, with a diff of the user's."""
    files.write(tmp_path / "mine.diff", MARKING)
    changes = {"engine.python": str(interpreter(tmp_path, site))}
    return profile.load(toy, changes | {"patches.files": str(tmp_path / "mine.diff")})


def test_it_starts_with_all_that_the_profile_gives_and_edits_nothing(
    mine, site, tmp_path, monkeypatch
):
    files.write(tmp_path / "my chat.jinja", "{{ messages }}")
    files.write(tmp_path / "table.csv", TABLE)
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/only/here")
    odd = "a 'b' $(touch x) `c`"
    changes = {
        "model.overrides.index_topk": 1024,
        "model.served_name": odd,
        "engine.flags.chat-template": str(tmp_path / "my chat.jinja"),
        "engine.flags.kv-offloading-size": 1,
        "engine.env.MINE": odd,
        "patches.gemm_tables": str(tmp_path / "table.csv"),
    }
    written = export.write(mine, tmp_path / "made", changes)
    assert "are left out: LD_LIBRARY_PATH" in " ".join(written.warnings)
    assert set(written.files) == set(filter(Path.is_file, written.folder.rglob("[!.]*")))
    folder = written.folder.rename(tmp_path / "moved here")
    (tmp_path / "my chat.jinja").unlink()
    (tmp_path / "linked").symlink_to(tmp_path / "weights")
    (folder / "files" / "clear_offload.py").write_text("print('cleared')")  # spares /dev/shm
    before = snapshot(site), snapshot(tmp_path / "weights")

    env = shell_of(tmp_path, mine.engine.python, MODEL_DIR=tmp_path / "linked")
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    with serving(folder, env, tmp_path / "log") as (endpoint, process):
        assert (endpoint.model, endpoint.max_model_len) == (odd, 8192)
        words = process.cmdline()
        variables = process.environ()
    assert (tmp_path / "log").read_text().startswith("cleared\nmy diff\n")
    assert (variables["MINE"], variables["VLLM_ROCM_USE_AITER"]) == (odd, "1")
    assert Path(variables["AITER_CONFIG_GEMM_A8W8_BLOCKSCALE"]).read_text() == TABLE
    assert Path(words[words.index("--chat-template") + 1]).read_text() == "{{ messages }}"
    config = Path(words[words.index("--model") + 1], "config.json")
    assert json.loads(config.read_text())["index_topk"] == 1024
    assert not list(overlay_in(tmp_path).glob("aiter/jit/*"))  # AITER builds for the table anew
    assert (snapshot(site), snapshot(tmp_path / "weights")) == before


def test_the_script_refuses_what_the_stack_was_not_made_for(mine, site, tmp_path):
    folder = export.write(mine, tmp_path / "made", {"patches.gpu": "gfx942"}, force=True).folder
    env = shell_of(tmp_path, mine.engine.python)

    def refusal(**more):
        done = start(folder, env | more)
        assert done.returncode == 2, done.stderr
        return done.stderr

    @contextlib.contextmanager
    def changed(path, content):
        before = path.read_bytes()
        path.write_bytes(content)
        yield
        path.write_bytes(before)

    with changed(site / "vllm-0.32.0.dist-info" / "METADATA", b"Name: vllm\nVersion: 0.33.0\n"):
        assert "is for vllm 0.32.0, and" in refusal()
    for unpatched in ("vllm/entrypoints/cli/main.py", "aiter/__init__.py"):
        with changed(site / unpatched, b"edited = True\n"):
            assert f"another build of {unpatched.partition('/')[0]}" in refusal()
    patch = folder / "stack.patch"
    with changed(patch, patch.read_bytes().replace(b"\n", b"\r\n")):
        assert "stack.patch is not the one" in refusal()
    assert "There is no nothing" in refusal(PYTHON="nothing")
    assert "Set MODEL_DIR" in refusal(MODEL_DIR="")
    assert "Export VLLM_API_KEY" in refusal(LISTEN_ON="0.0.0.0")
    rocminfo = Path(mine.engine.python).with_name("rocminfo")
    files.write(rocminfo, "#!/bin/sh\necho '  Name:  gfx950'\n")
    rocminfo.chmod(0o755)
    assert "patched for gfx942, and this machine has gfx950" in refusal()
    files.write(site / "aiter/jit/build/later.py", "")  # what AITER builds is no other source
    assert start(folder, env, "--prepare").returncode == 0


def dsw_on(version):
    return [f"patches.vllm_dir={wheels.vllm(version)}", "patches.gpu=gfx942"]


@pytest.mark.parametrize("version", ["0.20.1", "0.36.0"])
@pytest.mark.slow
def test_dsw_gives_the_overlays_very_bytes(version, tmp_path):
    status, answer = cli_json("export", "dsw", "--out", tmp_path / "made", *sets(*dsw_on(version)))
    names = [Path(path).name for path in answer["files"]]
    assert (status, names) == (0, ["README.md", "stack.patch", "start.sh", "Dockerfile"])
    wanted = patching.plan(standalone.load("dsw", dsw_on(version))).files
    assert len(wanted) > 1
    env = shell_of(tmp_path, interpreter(tmp_path, wheels.vllm(version)))
    done = start(tmp_path / "made", env, "--prepare")
    assert done.returncode == 0, done.stderr
    assert real_files(overlay_in(tmp_path)) == wanted
    backend = {"0.20.1": "triton", "0.36.0": "aiter_triton_mxfp4_bf16"}[version]
    assert f"--moe-backend {backend} " in (tmp_path / "made" / "start.sh").read_text()
    assert "ARG BASE\n" in (tmp_path / "made" / "Dockerfile").read_text()


LINES = [b"a\n", b"b\r\n", b"\n", b"\x0c\n", b"\xb4\xed\n", b"-- x\n", b"++ b/y\n", b"\0", b"\r"]
CONTENTS = st.lists(st.sampled_from(LINES), max_size=8).map(b"".join)


@settings(max_examples=40)
@given(old=st.none() | CONTENTS, new=CONTENTS)
def test_patch_and_git_make_any_file_from_its_diff(old, new, tmp_path):
    diff = building.exact_diff("vllm/a.py", old, new) + building.exact_diff("vllm/b", None, b"b\n")
    for program in (["patch", "-p1", "--binary", "--batch"], ["git", "apply"]):
        shutil.rmtree(tmp_path / "vllm", ignore_errors=True)
        if old is not None:
            files.write(tmp_path / "vllm" / "a.py", old)
        subprocess.run(program, input=diff, cwd=tmp_path, check=True, capture_output=True)
        assert real_files(tmp_path / "vllm") == {"a.py": new, "b": b"b\n"}


def test_wrong_answers_are_refused_unless_forced_and_then_said_at_each_start(tmp_path):
    skipping = [*dsw_on("0.20.1"), "patches.skip=window_rope"]
    with pytest.raises(Failed, match=r"KNOWN WRONG ANSWERS.*window_rope"):
        export.write("dsw", tmp_path / "made", skipping)
    with pytest.raises(NotJudged, match=r"Name it in patches\.gpu"):
        export.write("dsw", tmp_path / "made", dsw_on("0.20.1")[:1])
    with pytest.raises(Failed, match="has no flag --max-num-seq"):
        export.write("dsw", tmp_path / "made", [*dsw_on("0.20.1"), "engine.flags.max-num-seqz=1"])
    assert not (tmp_path / "made").exists()
    folder = export.write("dsw", tmp_path / "made", skipping, force=True).folder
    assert "Warning: KNOWN WRONG ANSWERS" in (folder / "README.md").read_text()
    write_model(tmp_path / "weights")
    env = shell_of(tmp_path, interpreter(tmp_path, wheels.vllm("0.20.1")))
    assert start(folder, env).stderr.startswith("KNOWN WRONG ANSWERS")  # then it lacks torch


def test_a_checkout_that_the_overlay_would_hide_is_refused(mine, site, tmp_path):
    (tmp_path / "checkout" / "vllm").mkdir(parents=True)
    (tmp_path / "checkout" / "vllm" / "__init__.py").touch()
    hidden = profile.change(mine, {"engine.env.PYTHONPATH": str(tmp_path / "checkout")})
    with pytest.raises(BadInput, match="export PYTHONPATH in your shell"):
        export.write(hidden, tmp_path / "made")
    with pytest.raises(BadInput, match="export PYTHONPATH in your shell"):
        launcher.load(hidden).command(hidden.engine.python)
    export.write(mine, tmp_path / "made", {"engine.env.PYTHONPATH": str(site)}, force=True)


def test_a_launch_file_is_sent_to_import(tmp_path):
    (tmp_path / "start.sh").write_text("vllm serve x")
    with pytest.raises(BadInput, match="dsv4lab import"):
        export.write(tmp_path / "start.sh", tmp_path / "made")


def test_a_pack_replaces_files_of_an_image_whose_source_was_not_read(site, tmp_path):
    pack = [f"patches.pack={write_pack(tmp_path / 'pack')}"]
    folder = export.write("mi300x", tmp_path / "made", pack, force=True).folder
    loaded = standalone.load("mi300x", pack)
    assert f"ARG BASE={loaded.stack.image}\n" in (folder / "Dockerfile").read_text()
    version = patching.image_version(loaded.stack.image)
    files.write(site / "vllm-0.32.0.dist-info" / "METADATA", f"Name: vllm\nVersion: {version}\n")
    files.write(site / MOE, "installed = 1\n")
    done = start(folder, shell_of(tmp_path, interpreter(tmp_path, site)), "--prepare")
    assert done.returncode == 0, done.stderr
    assert real_files(overlay_in(tmp_path)) == standalone.gather(loaded, force=True).survey.files
    assert (site / MOE).read_text() == "installed = 1\n"
    assert 'export TABLE="$overlay/"tuning/' in (folder / "start.sh").read_text()


def test_bad_input_and_secrets(mine, toy, tmp_path, monkeypatch):
    for name, words in (("endpoint", "starts no vLLM"), ("mini", "starts no vLLM")):
        done = cli("export", name, "--out", tmp_path / "made")
        assert done.returncode == 2 and words in done.stderr
    with pytest.raises(BadInput, match=r"Name a copy in patches\.vllm_dir"):
        export.write("dsw", tmp_path / "made", ["engine.python=no-such-python"])
    with pytest.raises(BadInput, match="Did you mean 'index_topk'"):
        export.write(mine, tmp_path / "made", ["model.overrides.index_topkk=1"])
    with pytest.raises(BadInput, match="holds something other"):
        export.write(mine, tmp_path / "weights")

    token = "hf_" + "aB3dE6gH9" * 4
    files.write(tmp_path / "chat.jinja", f"{{# {token} #}}")
    with pytest.raises(Failed, match="looks like a credential") as refusal:
        export.write(mine, tmp_path / "made", [f"engine.flags.chat-template={tmp_path}/chat.jinja"])
    assert token not in str(refusal.value) and not (tmp_path / "made").exists()

    monkeypatch.setenv("VLLM_API_KEY", "very-private-1")
    given = yaml.safe_load(toy.read_text())
    given["engine"]["flags"]["kv-transfer-config"] = {"password": "other-private-2"}
    toy.write_text(yaml.safe_dump(given))
    assert cli("export", toy, "--out", tmp_path / "made").returncode == 0
    written = b"".join(snapshot(tmp_path / "made").values())
    assert b"private" not in written and b"-e DSV4LAB_SECRET_PASSWORD" in written
