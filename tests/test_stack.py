"""The deployment, checked by real Docker Compose and run in real Caddy. No container is started."""

import http.client
import json
import mmap
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import wheels
from helpers import FAKES, cli, program, spawned
from test_pack import MOE, SITE, write_pack

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.serving import offload, processes, proxy, stack

IMAGE = "vllm/vllm-openai-rocm:v0.26.0@sha256:" + "0" * 64


def written(out, *more):
    done = cli(
        "stack",
        "mi300x",
        "--out",
        out,
        "--domain",
        "llm.example.org",
        "--allow",
        "203.0.113.0/24",
        *more,
    )
    assert done.returncode == 0, done.stderr
    subprocess.run(
        ["sha256sum", "--check", "--quiet", "--strict", "SHA256SUMS"], cwd=out, check=True
    )
    program("docker-compose")
    argv = [*stack.compose_command(out), "config", "--format", "json"]
    return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)["services"]


def test_compose_accepts_the_stack_with_a_packs_files_read_only(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "very-private")
    pack = write_pack(tmp_path / "pack")
    services = written(
        tmp_path / "out", "--set", f"patches.pack={pack}", "--set", "model.served_name=$HOME"
    )
    inference = services["inference"]
    assert all("@sha256:" in service["image"] for service in services.values())
    mounts = {mount["target"]: mount for mount in inference["volumes"]}
    assert mounts[f"{SITE}/{MOE}"]["read_only"] and inference["environment"]["TABLE"] in mounts
    assert [port["host_ip"] for port in inference["ports"]] == ["127.0.0.1"]
    flags = dict(zip(inference["command"], inference["command"][1:], strict=False))
    assert json.loads(flags["--speculative-config"])["num_speculative_tokens"] == 7
    assert (flags["--kv-cache-memory-bytes"], flags["--served-model-name"][-5:]) == (
        "20000000000",
        "$HOME",
    )
    assert "very-private" not in (tmp_path / "out" / "compose.yaml").read_text()


def test_our_own_patches_are_mounted_only_for_the_images_version(tmp_path):
    source = ("--set", f"patches.vllm_dir={wheels.vllm('0.26.0')}")
    inference = written(tmp_path / "out", *source, "--set", f"stack.image={IMAGE}")["inference"]
    patched = [m for m in inference["volumes"] if m["target"].startswith(SITE)]
    assert len(patched) >= 5 and all(
        m["read_only"] and Path(m["source"]).is_file() for m in patched
    )
    with pytest.raises(BadInput, match="the image has 0.26.1rc1"):  # noqa: RUF043
        stack.make(profile.load("mi300x", source[1:]))


@pytest.mark.parametrize(
    "allow", ["0.0.0.0/0", "::/0", "0.0.0.0/1,128.0.0.0/1", "203.0.113.7/8", "::ffff:0:0/96"]
)
def test_an_open_allow_list_needs_insisting_on(allow):
    with pytest.raises(BadInput, match="--allow-everyone"):
        proxy.caddyfile("a.example", [allow])
    assert "remote_ip" in proxy.caddyfile("a.example", [allow], allow_everyone=True)


@pytest.mark.parametrize(
    ("domain", "allow"),
    [("a {\n respond 200 }", "10.0.0.0/8"), ("a.example", "10.0.0.0/8 }"), ("a.example", "")],
)
def test_nothing_but_a_name_and_networks_reaches_the_caddyfile(domain, allow):
    with pytest.raises(BadInput):
        proxy.caddyfile(domain, [allow])


def test_real_caddy_streams_the_allowed_routes_and_refuses_the_rest(serve, tmp_path):
    first_arrived, port = threading.Event(), processes.claim_port("127.0.0.1", None)

    def pieces():
        yield b"data: one\n\n"
        yield b"data: two\n\n" if first_arrived.wait(20) else b"data: buffered\n\n"

    upstream = serve(answer=lambda prompt: {"raw": pieces()})
    (tmp_path / "Caddyfile").write_text(proxy.caddyfile(f"localhost:{port}", ["127.0.0.1"]))
    env = {"CADDY_BIND": "127.0.0.1", "CADDY_UPSTREAM": upstream.url, "HOME": str(tmp_path)}

    def ask(path, body=None, source="127.0.0.1"):
        unverified = ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(
            "localhost", port, source_address=(source, 0), context=unverified
        )
        connection.request("POST" if body else "GET", path, body)
        return connection.getresponse()

    with subprocess.Popen([program("caddy"), "run"], cwd=tmp_path, env=env) as caddy:
        try:
            while True:
                try:
                    assert ask("/v1/models").status == 200
                    break
                except OSError:
                    assert caddy.poll() is None
                    time.sleep(0.1)
            response = ask("/v1/completions", json.dumps({"prompt": "a"}))
            assert response.readline() == b"data: one\n"
            first_arrived.set()
            assert response.read() == b"\ndata: two\n\n"
            refused = (
                "/",
                "/tokenize",
                "/reset_prefix_cache",
                "/v1/models/../../tokenize",
                "/v1/modelsx",
            )
            assert {ask(path).status for path in refused} == {403}
            assert ask("/v1/models", source="127.0.0.2").status == 403
        finally:
            caddy.terminate()


def test_only_an_offload_file_that_nobody_holds_is_removed(tmp_path):
    opened, mapped, left = (tmp_path / f"vllm_offload_{n}.mmap" for n in ("open", "mapped", "left"))
    for path in (opened, mapped, left, tmp_path / "other.mmap"):
        path.write_bytes(bytes(8))
    with mapped.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with opened.open("rb"), mapping:
        subprocess.run([sys.executable, "-I", offload.__file__, tmp_path], check=True)
    assert [path.exists() for path in (opened, mapped, left, tmp_path / "other.mmap")] == [
        True,
        True,
        False,
        True,
    ]


def test_a_profile_launches_through_compose(lab_for, tmp_path, monkeypatch):
    shutil.copy(FAKES / "docker_compose.py", tmp_path / "engine" / "docker-compose")
    (tmp_path / "engine" / "docker-compose").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'engine'}{os.pathsep}{os.environ['PATH']}")
    port = processes.claim_port("127.0.0.1", None)
    lab = lab_for("engine.launcher=compose", f"engine.port={port}", f"stack.image={IMAGE}")
    assert lab.target().endpoint.url.endswith(str(port))
    assert lab.run.read()["machine"]["vllm"] == "0.26.0"
    lab.release()
    assert (stack.launch_folder(lab.profile) / "calls").read_text().split() == ["up", "down"]
    assert spawned() == []
