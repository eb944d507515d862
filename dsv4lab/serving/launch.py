"""Getting a server for a profile: reuse the running one, or start one and wait for it."""

from __future__ import annotations

import http.client
import os
import secrets
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from dsv4lab import files
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import Failed
from dsv4lab.holder import Holder
from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile
from dsv4lab.serving import arguments, command, engines, logs, offload, processes, registry, stack
from dsv4lab.serving.diagnosis import Diagnosis, diagnose_file
from dsv4lab.serving.diagnosis.verdict import UNKNOWN_FIX
from dsv4lab.serving.registry import Server, User

QUIET_S = 30
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerFailed(Failed):
    """The server did not start, or stopped working."""

    def __init__(self, what: str, diagnosis: Diagnosis, log: str | None = None) -> None:
        if diagnosis.kind == "none":  # it failed, and its log does not show it
            diagnosis = replace(diagnosis, kind="unknown", fix=UNKNOWN_FIX)
        if log and not diagnosis.evidence:
            diagnosis = replace(diagnosis, evidence=logs.excerpt(Path(log), 6))
        super().__init__(f"{what}\n{diagnosis}" + f"\nThe whole log: {log}" * bool(log))
        self.what, self.diagnosis, self.log = what, diagnosis, log


@dataclass(frozen=True)
class Request:
    """Who wants a server, and on what terms."""

    users: list[User]
    logs: Path
    keep: bool = False
    fresh: bool = False  # restart even when the running server matches
    verbose: bool = True


def fingerprint(profile: Profile, launch: command.Command) -> str:
    """Everything that a running server has already read."""
    weights = download.location(profile.model)
    stats = [
        (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in weights.iterdir() if p.is_file()
    ]
    inherited = {k: v for k, v in os.environ.items() if k.startswith(("VLLM_", "AITER_"))}
    visible = {k: v for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")}
    in_container = profile.engine.launcher == "compose"
    packages = (
        stack.make(profile).files["SHA256SUMS"]
        if in_container
        else engines.describe(launch.argv[0])
    )
    env = inherited | visible | launch.env
    return files.digest(launch.argv, env, profile.model.overrides, sorted(stats), packages)


def obtain(
    profile: Profile, request: Request, before_start: Callable[[], None]
) -> tuple[Server, bool]:
    """A server that lists its model, and whether it was started just now."""
    download.require(profile.model)
    in_container = profile.engine.launcher == "compose"
    launch = command.build(profile, "" if in_container else engines.require(profile.engine))
    wanted = fingerprint(profile, launch)
    process = None
    with registry.locked() as servers:
        server = _reusable(servers, profile, wanted, request)
        if server is None:
            before_start()
            if in_container:
                stack.write(stack.make(profile), stack.launch_folder(profile))
            else:
                tree.build(profile.model)
                if profile.engine.flags.get("kv-offloading-size"):
                    offload.clear()
            server, process = _spawn(profile, launch, wanted, request)
    if not server.ready:
        try:
            _await_ready(server, process, profile.engine.start_timeout_s, request.verbose)
        except BaseException:
            if process:
                server.stop()
            raise
    return server, process is not None


def _reusable(
    servers: list[Server], profile: Profile, wanted: str, request: Request
) -> Server | None:
    """The server to reuse, if any. Those in the way are stopped, unless another run needs them."""
    run = request.users[0].run
    for server in servers:
        same_port = server.port == profile.engine.port
        others = server.other_runs(run)
        if not same_port and (others or server.profile != profile.name):
            continue
        if server.fingerprint == wanted and not request.fresh:
            server.users += [user for user in request.users if user not in server.users]
            server.keep = server.keep or request.keep
            server.save()
            return server
        if others:
            name, pid = Path(str(others[0].run)).name, others[0].holder.pid
            raise Failed(
                f"The server on port {server.port} is in use by the run {name} (process "
                f"{pid}). Wait for it, choose another engine.port, or stop it "
                f"with `dsv4lab server down {server.profile} --force`."
            )
        server.stop()
    return None


def _spawn(
    profile: Profile, launch: command.Command, fingerprint: str, request: Request
) -> tuple[Server, subprocess.Popen[bytes]]:
    engine = profile.engine
    port = processes.claim_port(engine.host, engine.port)
    if port is None:
        raise Failed(f"Cannot listen on {engine.host}:{engine.port}. Choose another engine.port.")
    host = WILDCARDS.get(engine.host, engine.host)
    mark = secrets.token_hex(8)
    log = request.logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{profile.name}-{mark[:4]}.log"
    server = Server(
        mark=mark,
        profile=profile.name,
        fingerprint=fingerprint,
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        port=port,
        model=arguments.served_name(profile),
        log=str(log),
        stop_timeout_s=engine.stop_timeout_s,
        keep=request.keep,
        cleanup=launch.cleanup,
        users=list(request.users),
    )
    server.save()  # first, so that a kill in the next moment leaves nothing unaccounted for
    server.folder.mkdir()
    log.parent.mkdir(parents=True, exist_ok=True)
    # Its own session and a file for output let it outlive the notebook that started it.
    with log.open("ab") as output:
        process = subprocess.Popen(
            launch.on_port(port),
            env=launch.full_env() | processes.marked(mark),
            cwd=server.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server.leader = Holder.of(process.pid)
    server.save()
    return server, process


def _await_ready(
    server: Server, process: subprocess.Popen[bytes] | None, timeout_s: float, verbose: bool
) -> None:
    started = last_shown = time.monotonic()
    follower = logs.Follower(Path(server.log))

    def failure(what: str) -> ServerFailed:
        return ServerFailed(what, diagnose_file(Path(server.log)), server.log)

    while not _lists_models(server.url):
        now = time.monotonic()
        if not server.alive:
            status = f" with status {process.wait()}" if process else ""
            raise failure(f"The engine exited{status} after {seconds_label(now - started)}.")
        if now - started > timeout_s:
            raise failure(
                f"The engine was not ready within {timeout_s:g} s (engine.start_timeout_s)."
            )
        news = follower.progress()
        if not news and now - last_shown > QUIET_S:
            news = [f"still starting: {follower.last_line}"]
        for line in news if verbose else ():
            print(f"  {now - started:4.0f} s  {line[:160]}")
            last_shown = now
        time.sleep(0.2)
    ours = {member.pid for member in processes.members(server.mark, server.leader)}
    if not server.cleanup and processes.listeners(server.port) - ours:  # a container's is Docker's
        raise Failed(f"Another program answers on port {server.port}. Choose another engine.port.")
    with registry.locked() as servers:
        for stored in servers:
            if stored.mark == server.mark:
                stored.ready = server.ready = True
                stored.save()


def _lists_models(url: str) -> bool:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=2)
    try:
        connection.request("GET", "/v1/models")
        return connection.getresponse().status in (200, 401)  # 401: up, and asking for its key
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
