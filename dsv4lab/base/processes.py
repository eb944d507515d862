"""Running other programs, and finding and ending the processes of one server.

Every process of a server inherits a random mark in its environment. That finds an engine whose
parent was killed, and a reused pid can never carry it.
"""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil

from dsv4lab.base import files
from dsv4lab.base.process_id import ProcessId, is_running
from dsv4lab.workspace import NO_TELEMETRY

MARK = "DSV4LAB_SERVER"
MAX_OUTPUT_BYTES = 16 << 20
# An engine binds its port long after we pick it, and Linux gives those from 32768 up to anyone.
PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Output:
    """What a program printed, and why it gave no answer if it did not."""

    text: str = ""
    problem: str | None = None
    broken: bool = False  # the program is installed, and it failed or hung

    def json(self) -> Any:
        """The JSON that the program printed, after any warnings. None when there is none."""
        offset = 0
        for line in self.text.splitlines(keepends=True):
            if line.startswith(("{", "[")):
                with contextlib.suppress(ValueError):
                    return json.JSONDecoder().raw_decode(self.text, offset)[0]
            offset += len(line)
        return None


def start(argv: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
    """Start a program with no input, in a session of its own. `options` are those of Popen."""
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options)


def run(argv: Sequence[str], timeout_s: float, env: Mapping[str, str] | None = None) -> Output:
    """Run a program that may be missing, may fail or may hang. None of these raises."""
    env = {**os.environ, **NO_TELEMETRY, **(env or {})}
    # Files, not pipes: a process stuck in a GPU driver may never close its end of a pipe.
    with TemporaryFile() as out, TemporaryFile() as err, TemporaryDirectory() as empty:
        try:
            process = start(argv, stdout=out, stderr=err, cwd=empty, env=env)
        except FileNotFoundError:
            return Output(problem="not found")
        except OSError as error:
            return Output(problem=f"cannot run: {error.strerror}", broken=True)
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return Output(problem=f"no answer within {timeout_s:g} s", broken=True)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
        out.seek(0)
        err.seek(0)
        text = files.as_text(out.read(MAX_OUTPUT_BYTES))
        errors = files.as_text(err.read(MAX_OUTPUT_BYTES))
    if status == 0:
        return Output(text)
    lines = (errors.strip() or text.strip()).splitlines()
    last_line = lines[-1] if lines else ""
    return Output(text, f"exit status {status}: {last_line[:400]}", broken=True)


def marked(mark: str) -> dict[str, str]:
    """The variables that give this mark to a process and its children."""
    # vLLM renames its processes with setproctitle, which otherwise overwrites their environment.
    return {MARK: mark, "SPT_NOENV": "1"}


def members(mark: str, leader: ProcessId | None) -> list[psutil.Process]:
    """The live processes of a server: its leader, those with its mark, and their children."""
    head = leader.process() if leader else None
    family = {head} if head else set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                family.add(process)
    for process in list(family):
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return [process for process in family if is_running(process)]


def end(mark: str, leader: ProcessId | None, grace_s: float) -> None:
    """Ask the server to stop, and kill whatever is left of it after `grace_s`."""
    everyone = members(mark, leader)
    head = leader.process() if leader else None
    if head:  # it shuts its own workers down in order
        _signal(everyone, signal.SIGCONT)
        _signal([head], signal.SIGTERM, grace_s)
    _signal(everyone, signal.SIGTERM, min(grace_s, 2))
    for _ in range(5):  # a dying process may have started another
        left = [*filter(is_running, everyone), *members(mark, leader)]
        if not left:
            break
        _signal(left, signal.SIGKILL, 6)
    if head and not is_running(head):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(head.pid, os.WNOHANG)


def _signal(processes: list[psutil.Process], number: signal.Signals, wait_s: float = 0) -> None:
    """Send a signal, and wait at most `wait_s` for the processes to end."""
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
            process.send_signal(number)
    deadline = time.monotonic() + wait_s
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def claim_port(host: str, port: int | None, promised: Container[int] = ()) -> int | None:
    """`port` if it is free, and None if it is taken. For None, a free one that is not promised."""
    if port:
        candidates = [port]
    else:
        drawn = random.SystemRandom().sample(PORTS, 100)
        candidates = [each for each in drawn if each not in promised]
    for candidate in candidates:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):
                probe.bind((host, candidate))
                return candidate
    return None


def listeners(port: int) -> set[int | None]:
    """The pids that listen on a port; None stands for a process that we may not see."""
    with contextlib.suppress(psutil.Error):
        sockets = psutil.net_connections("tcp")
        return {s.pid for s in sockets if s.status == "LISTEN" and s.laddr and s.laddr.port == port}
    return set()
