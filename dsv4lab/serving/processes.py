"""Finding and ending one server's processes, and no others.

Every process of a server inherits a random mark in its environment. That finds an engine whose
parent was killed, and a reused pid can never carry it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time

import psutil

from dsv4lab.holder import Holder

MARK = "DSV4LAB_SERVER"


def marked(mark: str) -> dict[str, str]:
    # vLLM renames its processes with setproctitle, which otherwise overwrites their environment.
    return {MARK: mark, "SPT_NOENV": "1"}


def members(mark: str, leader: Holder | None) -> list[psutil.Process]:
    found = {p for p in psutil.process_iter() if _carries(p, mark)}
    if leader and (process := leader.process()):
        found.add(process)
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return [process for process in found if _running(process)]


def _carries(process: psutil.Process, mark: str) -> bool:
    try:
        return process.pid != os.getpid() and process.environ().get(MARK) == mark
    except (psutil.Error, OSError):
        return False


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end(mark: str, leader: Holder | None, grace_s: float) -> None:
    """Ask the server to stop, and kill whatever is left of it after `grace_s`."""
    everyone = members(mark, leader)
    head = leader.process() if leader else None
    if head:  # it shuts its own workers down in order
        _signal([head], "terminate")
        _signal(everyone, "resume")
        _wait([head], grace_s)
    _signal(everyone, "terminate")
    _wait(everyone, min(grace_s, 2))
    for _ in range(5):  # a dying process may have started another
        left = [*filter(_running, everyone), *members(mark, leader)]
        if not left:
            break
        _signal(left, "kill")
        _wait(left, 6)
    if leader:
        with contextlib.suppress(ChildProcessError):
            if head and not _running(head):
                os.waitpid(leader.pid, os.WNOHANG)


def _signal(processes: list[psutil.Process], verb: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
            getattr(process, verb)()


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def claim_port(host: str, port: int | None) -> int | None:
    """`port` if it is free, any free port if it is None, and None if it is taken."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port or 0))
        except OSError:
            return None
        return int(probe.getsockname()[1])


def listeners(port: int) -> set[int | None]:
    """The pids that listen on a port; None stands for a process that we may not see."""
    with contextlib.suppress(psutil.Error):
        sockets = psutil.net_connections("tcp")
        return {s.pid for s in sockets if s.status == "LISTEN" and s.laddr and s.laddr.port == port}
    return set()
