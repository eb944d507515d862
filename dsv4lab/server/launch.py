"""Gets a server for a profile: reuses the running one, or starts one and waits for it."""

import http.client
import os
import re
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from dsv4lab import workspace
from dsv4lab.base import files, privacy, processes
from dsv4lab.base.progress import QUIET_S
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import Failed, Stopped
from dsv4lab.profile import Profile, secret_flags
from dsv4lab.runs import Run
from dsv4lab.server import build_locks, engines, offload, patching, registry, surroundings, weights
from dsv4lab.server.registry import RunningServer, User
from dsv4lab.tools import deploy
from dsv4lab.tools.diagnosis import Diagnosis, after_exit, diagnose_file, logs

ANY_PORT = "<a free port>"
READ_AT_START = re.compile(r"^(VLLM|AITER|DSV4LAB_SECRET)_|_VISIBLE_DEVICES$")  # by the engine
# For the engines that we install, which run on a CPU
ON_A_CPU = {
    # A waiting thread spins for milliseconds, which on a busy machine keeps the other off its core.
    "GOMP_SPINCOUNT": "3000",
    # Freed tensors are kept for reuse, in place of new pages from the system for each.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "1000000000",
}
NO_COMPILING = {"TORCH_COMPILE_DISABLE": "1"}  # even in eager mode, vLLM compiles its sampler
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the miniature is so small that a second thread slows it
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerFailed(Failed):
    """The server did not start, or stopped working."""

    def __init__(self, what: str, diagnosis: Diagnosis, log: str | None = None) -> None:
        if diagnosis.kind == "none":  # it is gone, and its log does not show why
            diagnosis = after_exit(diagnosis, None)
        if log and not diagnosis.evidence:
            diagnosis = replace(diagnosis, evidence=logs.excerpt(Path(log), 6))
        super().__init__(f"{what}\n{diagnosis}" + (f"\nThe whole log: {log}" if log else ""))
        self.what, self.diagnosis, self.log = what, diagnosis, log


@dataclass(frozen=True)
class Command:
    """The command that starts a server. `env` is added to the user's own environment."""

    argv: list[str]
    env: dict[str, str]
    cleanup: list[str] = field(default_factory=list)  # run once its processes have ended

    def __str__(self) -> str:
        words = [f"{k}={shlex.quote(v)}" for k, v in privacy.mask_variables(self.env).items()]
        return " ".join([*words, *map(secret_flags.quoted, self.argv)]).replace(" --", " \\\n  --")

    def full_env(self) -> dict[str, str]:
        """The user's environment, less what belongs to the workbench's own interpreter."""
        env = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "MPLBACKEND")}
        others = [folder for folder in os.get_exec_path() if Path(folder) != engines.OWN_BIN]
        env["PATH"] = os.pathsep.join(filter(None, [self.argv[0].rpartition("/")[0], *others]))
        env |= self.env
        # Programs differ in which spelling they read, so each gets the hosts of both.
        listed = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')},127.0.0.1,localhost,::1"
        hosts = dict.fromkeys(host.strip() for host in listed.split(",") if host.strip())
        direct = "*" if "*" in hosts else ",".join(hosts)
        return env | {"NO_PROXY": direct, "no_proxy": direct}


def command(profile: Profile, python: str) -> Command:
    """The command that starts the profile's server. A container needs no `python`."""
    engine = profile.engine
    if engines.in_container(engine):
        compose = deploy.compose_command(deploy.launch_folder(profile))
        up = ["up", "--abort-on-container-exit", "--no-log-prefix", "--force-recreate"]
        return Command([*compose, *up], {}, [*compose, "down"])
    tree = str(weights.tree_location(profile.model))
    env = {**workspace.NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if engine.install:
        on_a_cpu = ON_A_CPU | (NO_COMPILING if engine.flags.get("enforce-eager") else {})
        on_a_cpu |= ONE_THREAD if profile.model.source == "miniature" else {}
        env |= {name: value for name, value in on_a_cpu.items() if name not in os.environ}
    env |= engine.env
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
    env = {k: v for k, v in os.environ.items() if READ_AT_START.search(k)} | launch.env
    if engines.in_container(profile.engine):
        packages: object = deploy.make(profile).files["SHA256SUMS"]
    else:
        packages = engines.describe(launch.argv[0])
    around = surroundings.digest(profile)
    return files.digest(launch.argv, env, profile.model.overrides, stats, packages, around)


def obtain(
    run: Run,
    profile: Profile,
    prepare: Callable[[bool], None],
    keep: bool,
    fresh: bool,
    verbose: bool,
) -> tuple[RunningServer, bool]:
    """A server that lists its model, and whether it was started just now.

    `prepare` is called first, with whether a start follows. With `fresh`, a server that matches is
    started again too.
    """
    users = [User(run.key, processes.ProcessId.of())]
    if runner := run.runner():
        users.append(User(run.key, runner, batch=True))
    weights.require(profile.model)
    python = "" if engines.in_container(profile.engine) else engines.require(profile.engine)
    launch, process = command(profile, python), None
    wanted = fingerprint(profile, launch)
    with registry.locked() as servers:
        server = _reusable(servers, profile, None if fresh else wanted, run)
        if server is None:
            _clear_stale_locks(profile)  # preparing imports AITER, which may build
            prepare(True)
            _clear_stale_locks(profile)  # the overlay may now link to an installed AITER's lock
            server, process = _spawn(profile, launch, wanted, run)
        else:
            prepare(False)
        server.users += [user for user in users if user not in server.users]
        server.keep = server.keep or keep
        server.save()
    if not server.ready:
        try:
            _await_ready(server, process, profile.engine.start_timeout_s, verbose)
        except BaseException as error:
            if process:
                server.stop(on_purpose=isinstance(error, KeyboardInterrupt))
            raise
        server.mask_log()
    return server, process is not None


def _clear_stale_locks(profile: Profile) -> None:
    """Clear the locks of AITER's builds in the overlay. Those in other folders are the user's."""
    if engines.in_container(profile.engine):
        return
    planned = patching.plan(profile)
    if planned and planned.files:
        build_locks.clear(patching.location(planned) / "aiter" / "jit")


def _reusable(
    servers: list[RunningServer], profile: Profile, wanted: str | None, run: Run
) -> RunningServer | None:
    """The server to reuse, if any. Those in the way are stopped, unless another run needs them."""
    for server in servers:
        same_port = server.port == profile.engine.port
        others = server.other_runs(run.key)
        if not same_port and (others or server.profile != profile.name):
            continue
        if server.fingerprint == wanted:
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
    profile: Profile, launch: Command, fingerprint: str, run: Run
) -> tuple[RunningServer, subprocess.Popen[bytes]]:
    """Write what the engine reads, start it, and put it in the registry."""
    engine, flags = profile.engine, secret_flags.filled_in(profile.engine.flags)
    if engines.in_container(engine):
        deploy.write(deploy.make(profile), deploy.launch_folder(profile))
    else:
        weights.build_tree(profile.model)
        if engine.flags.get("kv-offloading-size"):
            offload.clear()
    port = processes.claim_port(engine.host, engine.port, {each.port for each in registry.known()})
    if port is None:
        raise Failed(f"Cannot listen on {engine.host}:{engine.port}. Choose another engine.port.")
    host = WILDCARDS.get(engine.host, engine.host)
    mark = secrets.token_hex(8)
    log = run.path / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{profile.name}-{mark[:4]}.log"
    server = RunningServer(
        mark=mark,
        profile=profile.name,
        fingerprint=fingerprint,
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        port=port,
        model=engines.served_name(profile),
        title=weights.title(profile.model),
        stand_in=profile.model.stand_in,
        log=str(log),
        stop_timeout_s=engine.stop_timeout_s,
        cleanup=launch.cleanup,
    )
    server.save()  # first, so that a kill in the next moment leaves nothing unaccounted for
    server.folder.mkdir()
    log.parent.mkdir(parents=True, exist_ok=True)
    argv = [str(port) if word == ANY_PORT else word for word in launch.argv]
    if flags != engine.flags and not engines.in_container(engine):  # Compose fills them in itself
        argv[-len(engines.flag_words(flags)) :] = engines.flag_words(flags)
    env = launch.full_env() | processes.marked(mark)
    # Its own session and a file for output let it outlive the notebook that started it.
    with log.open("ab") as output:
        process = processes.start(argv, env=env, cwd=server.folder, stdout=output, stderr=output)
    server.leader = processes.ProcessId.of(process.pid)
    return server, process


def _await_ready(
    server: RunningServer, process: subprocess.Popen[bytes] | None, timeout_s: float, verbose: bool
) -> None:
    started = last_shown = time.monotonic()
    log = Path(server.log)
    progress = logs.follow(log)
    locks = build_locks.Watch(log)
    while not _lists_models(server.url) or server.was_stopped:
        now, alive = time.monotonic(), server.alive
        if server.was_stopped:  # asked after `alive`, since the marker comes before the end
            raise Stopped(f"The server of {server.profile} was stopped before it was ready.")
        if not alive:
            status = process.wait() if process else None
            how = f" with status {status}" if process else ""
            what = f"The engine exited{how} after {seconds_label(now - started)}."
            raise ServerFailed(what, after_exit(diagnose_file(log), status), server.log)
        if now - started > timeout_s:
            what = f"The engine was not ready within {timeout_s:g} s (engine.start_timeout_s)."
            found = diagnose_file(log)
            if found.kind == "none":
                found = found.as_kind("unknown", "still_starting")
            raise ServerFailed(what, found, server.log)
        stale_lock = None if server.cleanup else locks.stuck_on()  # a container has its own files
        if stale_lock:
            what = f"The engine waits for a lock that no build holds. Delete {stale_lock}."
            raise ServerFailed(what, diagnose_file(log).as_kind("build_lock", "stale"), server.log)
        news, last_line = next(progress)
        news = news if verbose else []
        if not news and now - last_shown > QUIET_S:
            news = [f"still starting: {last_line}"]
        for line in news:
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
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/v1/models")
        return connection.getresponse().status in (200, 401)  # 401: up, and asking for its key
    return False
