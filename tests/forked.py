"""Runs the `dsv4lab` command in a fork of a process that has imported the slow libraries.

That saves a test one to three seconds a command. The package itself is imported anew each time, so
a command still has its own process, and shows a missing import.
"""

import atexit
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

LIBRARIES = [
    *("aiohttp", "filelock", "jinja2", "jsonschema", "matplotlib.figure", "nbconvert", "httpx2"),
    *("pandas", "papermill", "psutil", "pydantic.main", "scipy.stats", "seaborn", "typer", "yaml"),
]
CONTEXT = multiprocessing.get_context("forkserver")
AT_THE_START = dict(os.environ)


@functools.cache
def _start():
    """Start the process that is forked. It outlives a test, so it gets no test's variables."""
    CONTEXT.set_forkserver_preload([__name__, *LIBRARIES])
    with mock.patch.dict(os.environ, AT_THE_START, clear=True):
        forkserver.ensure_running()


def python_is_set_otherwise():
    """Whether a test has changed a variable that Python reads at its start."""
    return any(name.startswith("PYTHON") for name, _ in os.environ.items() ^ AT_THE_START.items())


def run(arguments, cwd=None, input=""):
    """Like subprocess.run with text and captured output."""
    _start()
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for path, text in zip(streams, (input, "", ""), strict=True):
            path.write_text(text)
        order = (arguments, cwd or Path.cwd(), dict(os.environ), streams)
        child = CONTEXT.Process(target=_be_the_command, args=order)
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        output, errors = (path.read_text() for path in streams[1:])
    return subprocess.CompletedProcess(arguments, child.exitcode, output, errors)


def _be_the_command(arguments, cwd, env, streams):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    sys.stdin = os.fdopen(0)
    sys.argv = ["dsv4lab", *arguments]
    tempfile.tempdir = None
    from dsv4lab.cli import main

    try:
        main()
    finally:
        atexit._run_exitfuncs()
