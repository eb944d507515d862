"""Gets a server for a profile: reuses the running one, or starts one and waits for it."""

import http.client
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from dsv4lab import files, privacy, processes, workspace
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import Failed, Stopped
from dsv4lab.profile import Profile
from dsv4lab.server import deploy, engines, logs, offload, patching, registry, weights
from dsv4lab.server.diagnosis import Diagnosis, diagnose_file
from dsv4lab.server.registry import RunningServer, User

ANY_PORT = "<a free port>"
QUIET_S = 30
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerFailed(Failed):
    """The server did not start, or stopped working."""

    def __init__(self, what: str, diagnosis: Diagnosis, log: str | None = None) -> None:
        if diagnosis.kind == "none":  # it failed, and its log does not show it
            diagnosis = Diagnosis.of("unknown", diagnosis.figures, diagnosis.evidence)
        if log and not diagnosis.evidence:
            diagnosis = replace(diagnosis, evidence=logs.excerpt(Path(log), 6))
        super().__init__(f"{what}\n{diagnosis}" + (f"\nThe whole log: {log}" if log else ""))
        self.what, self.diagnosis, self.log = what, diagnosis, log


@dataclass(frozen=True)
class Request:
    """Who wants a server, and on what terms."""

    users: list[User]
    logs: Path
    keep: bool = False
    fresh: bool = False  # restart even when the running server matches
    verbose: bool = True


@dataclass(frozen=True)
class Command:
    """The command that starts a server. `env` is added to the user's own environment."""

    argv: list[str]
    env: dict[str, str]
    cleanup: list[str] = field(default_factory=list)  # run once its processes have ended

    def __str__(self) -> str:
        words = [f"{k}={shlex.quote(v)}" for k, v in privacy.mask_variables(self.env).items()]
        return " ".join([*words, shlex.join(self.argv)]).replace(" --", " \\\n  --")

    def full_env(self) -> dict[str, str]:
        """The user's environment, less what belongs to the workbench's own interpreter."""
        env = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "MPLBACKEND")}
        ours = str(Path(sys.prefix, "bin")) if sys.prefix != sys.base_prefix else None
        path = [self.argv[0].rpartition("/")[0], *(p for p in os.get_exec_path() if p != ours)]
        env["PATH"] = os.pathsep.join(filter(None, path))
        for name in ("NO_PROXY", "no_proxy"):
            env[name] = ",".join(filter(None, [env.get(name), "127.0.0.1,localhost,::1"]))
        return env | self.env


def command(profile: Profile, python: str) -> Command:
    """The command that starts the profile's server. A container needs no `python`."""
    engine = profile.engine
    if engines.in_container(engine):
        compose = deploy.compose_command(deploy.launch_folder(profile))
        up = ["up", "--abort-on-container-exit", "--no-log-prefix", "--force-recreate"]
        return Command([*compose, *up], {}, [*compose, "down"])
    tree = str(weights.tree_location(profile.model))
    env = {**workspace.NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **engine.env}
    env |= patching.variables(patching.plan(profile), env)
    return Command(engines.argv(profile, python, tree, engine.host, engine.port or ANY_PORT), env)


def describe(profile: Profile) -> str:
    """The launch command as shell text, with secrets masked."""
    if not profile.launches:
        return f"# Nothing is launched: the server at {profile.engine.url} is someone else's."
    return str(command(profile, engines.find(profile.engine) or "python3"))


def fingerprint(profile: Profile, launch: Command) -> str:
    """A digest of all that a server reads at its start. A server is reused only if it matches."""
    paths = [path for path in weights.location(profile.model).iterdir() if path.is_file()]
    stats = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    inherited = {k: v for k, v in os.environ.items() if k.startswith(("VLLM_", "AITER_"))}
    visible = {k: v for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")}
    if engines.in_container(profile.engine):
        packages: object = deploy.make(profile).files["SHA256SUMS"]
    else:
        packages = engines.describe(launch.argv[0])
    env = inherited | visible | launch.env
    return files.digest(launch.argv, env, profile.model.overrides, stats, packages)


def obtain(
    profile: Profile, request: Request, before_start: Callable[[], None]
) -> tuple[RunningServer, bool]:
    """A server that lists its model, and whether it was started just now."""
    weights.require(profile.model)
    in_container = engines.in_container(profile.engine)
    launch = command(profile, "" if in_container else engines.require(profile.engine))
    wanted = fingerprint(profile, launch)
    process = None
    with registry.locked() as servers:
        server = _reusable(servers, profile, wanted, request)
        if server is None:
            before_start()
            if in_container:
                deploy.write(deploy.make(profile), deploy.launch_folder(profile))
            else:
                weights.build_tree(profile.model)
                if profile.engine.flags.get("kv-offloading-size"):
                    offload.clear()
            server, process = _spawn(profile, launch, wanted, request)
    if not server.ready:
        try:
            _await_ready(server, process, profile.engine.start_timeout_s, request.verbose)
        except BaseException as error:
            if process:
                server.stop(on_purpose=isinstance(error, KeyboardInterrupt))
            raise
    return server, process is not None


def _reusable(
    servers: list[RunningServer], profile: Profile, wanted: str, request: Request
) -> RunningServer | None:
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
    profile: Profile, launch: Command, fingerprint: str, request: Request
) -> tuple[RunningServer, subprocess.Popen[bytes]]:
    engine = profile.engine
    port = processes.claim_port(engine.host, engine.port)
    if port is None:
        raise Failed(f"Cannot listen on {engine.host}:{engine.port}. Choose another engine.port.")
    host = WILDCARDS.get(engine.host, engine.host)
    mark = secrets.token_hex(8)
    log = request.logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{profile.name}-{mark[:4]}.log"
    server = RunningServer(
        mark=mark,
        profile=profile.name,
        fingerprint=fingerprint,
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        port=port,
        model=engines.served_name(profile),
        title=weights.title(profile.model),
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
            [str(port) if word == ANY_PORT else word for word in launch.argv],
            env=launch.full_env() | processes.marked(mark),
            cwd=server.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server.leader = processes.ProcessId.of(process.pid)
    server.save()
    return server, process


def _await_ready(
    server: RunningServer, process: subprocess.Popen[bytes] | None, timeout_s: float, verbose: bool
) -> None:
    started = last_shown = time.monotonic()
    follower = logs.Follower(Path(server.log))

    def failure(what: str) -> ServerFailed:
        return ServerFailed(what, diagnose_file(Path(server.log)), server.log)

    while not _lists_models(server.url) or server.was_stopped:
        now, alive = time.monotonic(), server.alive
        if server.was_stopped:  # asked after `alive`, since the marker comes before the end
            raise Stopped(f"The server of {server.profile} was stopped before it was ready.")
        if not alive:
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
