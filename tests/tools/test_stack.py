"""The deployment, checked by real Docker Compose and run in real Caddy. No container is started."""

import contextlib
import http.client
import json
import mmap
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import wheels
from fake_server import Handler
from helpers import cli, cli_json, program, sets, spare_port, spawned, wait_for
from packs import MOE, SITE, write_pack

from dsv4lab import profile
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.server import engines, offload, preflight, stack
from dsv4lab.server.machine.gpus import Gpu
from dsv4lab.tools import deploy
from dsv4lab.tools.deploy import readiness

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
    argv = [*deploy.compose_command(out), "config", "--format", "json"]
    return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)["services"]


def test_compose_accepts_the_stack_with_a_packs_files_read_only(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "very-private")
    pack = write_pack(tmp_path / "pack")
    services = written(
        tmp_path / "out",
        "--force",
        "--set",
        f"patches.pack={pack}",
        "--set",
        "model.served_name=$HOME",
    )
    inference = services["inference"]
    assert all("@sha256:" in service["image"] for service in services.values())
    mounts = {mount["target"]: mount for mount in inference["volumes"]}
    assert mounts[f"{SITE}/{MOE}"]["read_only"] and inference["environment"]["TABLE"] in mounts
    assert all(Path(m["source"]).exists() for m in mounts.values() if m["target"] != "/model")
    assert services["caddy"]["depends_on"]["inference"]["condition"] == "service_healthy"
    assert f":{deploy.READY_PORT}/" in inference["healthcheck"]["test"][-1]
    assert [port["host_ip"] for port in inference["ports"]] == ["127.0.0.1"]
    flags = dict(zip(inference["command"], inference["command"][1:], strict=False))
    assert json.loads(flags["--speculative-config"])["num_speculative_tokens"] == 7
    assert (flags["--kv-cache-memory-bytes"], flags["--served-model-name"][-5:]) == (
        "20000000000",
        "$HOME",
    )
    assert "very-private" not in (tmp_path / "out" / "compose.yaml").read_text()


def test_a_stack_with_a_known_defect_is_written_only_by_force(tmp_path):
    where = ("--out", tmp_path / "out", "--domain", "llm.example.org", "--allow", "203.0.113.0/24")
    refused = cli("stack", "mi300x", *where)
    assert refused.returncode == 1 and not (tmp_path / "out").exists()
    assert all(word in refused.stderr for word in ("window_rope", "patches.vllm_dir", "--force"))
    forced = cli("stack", "mi300x", *where, "--force")
    assert forced.returncode == 0 and "Warning: KNOWN WRONG ANSWERS" in forced.stdout


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ("engine.flags.moe-backend=triton", Failed, "--moe-backend triton_unfused"),
        ("engine.flags.max-num-sqs=4", Failed, "has no flag --max-num-sqs"),
        ("engine.flags.max-num-seqs=4K", Failed, "less than max-num-seqs"),
        ("patches.gpu=null", NotJudged, "Name it in patches.gpu"),
        (f"patches.vllm_dir=null stack.image=a@sha256:{'1' * 64}", NotJudged, "is not known"),
    ],
)
def test_a_stack_that_will_not_start_or_was_not_examined_is_refused(setting, error, message):
    def warnings(loaded, force=False):
        return preflight.require_deployable(loaded, stack.make(loaded), force)

    source = f"patches.vllm_dir={wheels.vllm('0.26.0')} stack.image={IMAGE}"
    sound = profile.load("mi300x", f"{source} engine.flags.moe-backend=triton_unfused")
    assert message not in " ".join(warnings(sound))
    with pytest.raises(error, match=f"(?s){message}.*--force"):
        warnings(profile.change(sound, setting))
    assert message in " ".join(warnings(profile.change(sound, setting), force=True))


def test_our_own_patches_are_mounted_only_for_the_images_version(tmp_path):
    source = ("--set", f"patches.vllm_dir={wheels.vllm('0.26.0')}")
    unfused = sets(f"stack.image={IMAGE}", "engine.flags.moe-backend=triton_unfused")
    inference = written(tmp_path / "out", *source, *unfused)["inference"]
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
        deploy.caddyfile("a.example", [allow])
    assert "remote_ip" in deploy.caddyfile("a.example", [allow], allow_everyone=True)


@pytest.mark.parametrize(
    ("domain", "allow"),
    [("a {\n respond 200 }", "10.0.0.0/8"), ("a.example", "10.0.0.0/8 }"), ("a.example", "")],
)
def test_nothing_but_a_name_and_networks_reaches_the_caddyfile(domain, allow):
    with pytest.raises(BadInput):
        deploy.caddyfile(domain, [allow])


def connect(port, source="127.0.0.1"):
    unverified = ssl._create_unverified_context()
    return http.client.HTTPSConnection(
        "localhost", port, source_address=(source, 0), context=unverified
    )


def models_status(port, *processes):
    assert all(process.poll() is None for process in processes)
    with contextlib.suppress(OSError), contextlib.closing(connect(port)) as connection:
        connection.request("GET", "/v1/models")
        return connection.getresponse().status


def start_caddy(folder, settings, upstream, ready_port):
    (folder / "Caddyfile").write_text(settings)
    env = {"CADDY_BIND": "127.0.0.1", "CADDY_UPSTREAM": upstream.url, "HOME": str(folder)}
    env["CADDY_READY_PORT"] = str(ready_port)
    return subprocess.Popen([program("caddy"), "run"], cwd=folder, env=env)


def test_real_caddy_waits_for_the_warm_up_then_streams_only_the_allowed_routes(serve, tmp_path):
    first_arrived, port = threading.Event(), spare_port()

    def pieces():
        yield b"data: one\n\n"
        yield b"data: two\n\n" if first_arrived.wait(20) else b"data: buffered\n\n"

    def answer(prompt):
        if len(prompt) > 8000:
            warming.set()
            warm.wait(60)
        return {"raw": pieces()} if prompt == "a" else "391"

    warming, warm = threading.Event(), threading.Event()
    upstream = serve(answer=answer)
    settings, ready_port = deploy.caddyfile(f"localhost:{port}", ["127.0.0.1"]), spare_port()
    made = stack.make(profile.load("mi300x"), "localhost", "unused").files
    checks = json.loads(made["readiness.json"])
    here = {"url": upstream.url, "listen": ["127.0.0.1", ready_port]}
    (tmp_path / "readiness.json").write_text(json.dumps(checks | here))
    (tmp_path / "readiness.py").write_bytes(made["readiness.py"])

    def ask(path, body=None, source="127.0.0.1"):
        connection = connect(port, source)
        connection.request("POST" if body else "GET", path, body)
        return connection.getresponse()

    argv = [sys.executable, "-I", "readiness.py", "readiness.json"]
    with (
        start_caddy(tmp_path, settings, upstream, ready_port) as caddy,
        subprocess.Popen(argv, cwd=tmp_path) as checker,
    ):
        try:
            wait_for(lambda: warming.is_set() and models_status(port, caddy, checker) == 503, 60)
            assert len(upstream.requests[-1][1]["prompt"]) == 8900 - 16
            warm.set()
            wait_for(lambda: models_status(port, caddy, checker) == 200, 60)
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
            checker.terminate()


def test_real_caddy_passes_on_a_request_only_when_it_has_all_of_it(serve, tmp_path):
    """An answer that starts while Caddy still reads the request is now and then cut short."""
    reached, port = threading.Event(), spare_port()

    class Watched(Handler):
        def do_POST(self):
            reached.set()
            super().do_POST()

    upstream = serve(answer=lambda prompt: {"raw": [str(len(prompt)).encode()]})
    upstream.RequestHandlerClass = Watched
    settings = deploy.caddyfile(f"localhost:{port}", ["127.0.0.1"])
    settings = settings.replace("health_uri /", "health_uri /health")
    body = json.dumps({"prompt": "针" * 2**20}).encode()

    with start_caddy(tmp_path, settings, upstream, upstream.server_port) as caddy:
        try:
            wait_for(lambda: models_status(port, caddy) == 200, 60)
            connection = connect(port)
            connection.request("POST", "/v1/completions", body[:-1], {"Content-Length": len(body)})
            assert not reached.wait(1)
            connection.send(body[-1:])
            assert connection.getresponse().read() == b"1048576" and reached.is_set()
        finally:
            caddy.kill()


def test_a_server_that_fails_a_gate_is_never_ready(serve):
    checks = json.loads(stack.make(profile.load("mi300x"), "a", "b").files["readiness.json"])
    assert readiness.trouble(checks | {"url": serve().url}) is None
    wrong = serve(answer=lambda prompt: "3910")
    assert readiness.trouble(checks | {"url": wrong.url}) == "What is 17 x 23? -> '3910'"
    broken = serve(answer=lambda prompt: "391" if "17" in prompt else {"status": 500})
    looping = serve(answer=lambda prompt: "391" + "!" * 12)
    assert readiness.trouble(checks | {"url": looping.url}).endswith("!!!'")
    assert "500" in readiness.trouble(checks | {"url": broken.url})


def test_under_compose_the_image_and_the_gpu_are_still_judged(compose, tmp_path, monkeypatch):
    def errors(*more):
        problems = preflight.check(profile.load("mi300x", [*compose, *more]))
        return " ".join(problem.message for problem in problems if problem.level == "error")

    pack = f"patches.pack={write_pack(tmp_path / 'pack')}"
    assert "Pass --moe-backend triton_unfused" in errors()
    assert "moe-backend" not in errors("engine.flags.moe-backend=triton_unfused")
    monkeypatch.setattr(engines, "gpus", lambda python: [Gpu("MI308X", "gfx942", 80)])
    assert "compute units" not in errors(pack) and "patches.vllm_dir" in errors(pack)
    code, answer = cli_json("patch", "status", "mi300x", *sets(*compose, pack))
    assert (code, answer["vllm"][:9]) == (1, "0.26.1rc1")
    assert {row["id"]: row["built"] for row in answer["patches"]}["fused_silu_routing"] == "pack"
    differing = cli_json("env", "mi300x", *sets(*compose))[1]["differences"]
    assert not {"vLLM", "AITER"} & {row["what"] for row in differing}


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


def test_a_hugging_face_snapshot_launches_through_compose(lab_for, compose, tmp_path):
    (tmp_path / "blobs").mkdir()
    for file in list((tmp_path / "weights").iterdir()):
        file.rename(tmp_path / "blobs" / file.name)
        file.symlink_to(f"../blobs/{file.name}")
    lab = lab_for(*compose, f"stack.image={IMAGE}")
    assert lab.target().endpoint.url.endswith(str(lab.profile.engine.port))
    assert lab.run.read()["machine"]["vllm"] == "0.26.0"
    lab.release()
    assert (stack.Project(lab.profile).folder / "calls").read_text().split() == ["up", "down"]
    assert spawned() == []
