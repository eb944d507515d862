"""A new Jupyter kernel for each notebook of a batch, forked from a process with the slow imports.

A fork shares nothing with the notebooks before it, and saves seconds of importing.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import uuid
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning.local_provisioner import LocalProvisioner

from dsv4lab.errors import Failed

SLOW_IMPORTS = (
    "ipykernel.kernelapp",
    "scrapbook",
    "seaborn",
    "httpx2",
    "dsv4lab.notebook",
    "dsv4lab.lab.evidence",
)
# As in any kernel, the working folder goes on the path only after the imports.
START = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as k; k.main()"


class _ForeignProcess(psutil.Process):
    """A process that is not our child, as jupyter_client wants to see it."""

    def poll(self) -> int | None:
        return None if self.is_running() else 0


class _Forked(LocalProvisioner):
    async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
        parent = template()
        assert parent.stdin and parent.stdout
        order = {"argv": cmd[cmd.index("-f") :], "env": options["env"], "cwd": os.getcwd()}  # noqa: PTH109
        with contextlib.suppress(OSError):
            print(json.dumps(order), file=parent.stdin, flush=True)
        if not (pid := parent.stdout.readline()):
            template.cache_clear()
            raise Failed("No kernel could be started. The lines above may say why.")
        self.pid = int(pid)
        self.process = _ForeignProcess(self.pid)  # type: ignore[assignment]
        return self.connection_info


@functools.cache
def template() -> "subprocess.Popen[str]":
    """The process that kernels are forked from. It ends with us, and its kernel with it."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", START], start_new_session=True, **pipes)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return process


def manager() -> AsyncKernelManager:
    """The manager of one new kernel of this interpreter, whatever kernels the user has."""
    found = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    # TCP ports are picked before they are bound, and a run beside this one could take them.
    found.transport = "ipc"
    found.ip = f"@dsv4lab-{uuid.uuid4().hex}"
    found.provisioner = _Forked(kernel_spec=found.kernel_spec, parent=found)
    return found


def end(manager: AsyncKernelManager) -> None:
    if process := getattr(manager.provisioner, "process", None):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            process.wait()


def _serve() -> Any:
    """Fork for each order on standard input. Only a fork returns, with its order."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["MPLBACKEND"] = (
        os.environ.get("MPLBACKEND") or "module://matplotlib_inline.backend_inline"
    )
    gc.disable()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # an ended kernel leaves no zombie
    for line in sys.stdin:
        if not (pid := os.fork()):
            answers.close()
            return json.loads(line)
        print(pid, file=answers)
    os._exit(0)


def main() -> None:
    """Be the template, and in each of its forks a kernel."""
    order = _serve()
    import numpy as np
    from ipykernel.kernelapp import IPKernelApp

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(order["cwd"])
    os.environ.update(order["env"], JPY_PARENT_PID=str(os.getppid()))
    np.random.seed()  # or every kernel would draw the same numbers
    IPKernelApp.launch_instance([*order["argv"], f"--IPKernelApp.parent_handle={os.getppid()}"])
