"""A long child is logged, can be stopped, and never outlives its parent."""

import subprocess
import sys
import time

import psutil
import pytest

from dsv4lab.base import children
from dsv4lab.base.process_id import ProcessId


def run(script, log, **options):
    lines = []
    status = children.run_logged(["sh", "-c", script], log, on_line=lines.append, **options)
    return status, lines


def ends_soon(pid):
    try:
        process = ProcessId.of(int(pid))
    except psutil.NoSuchProcess:
        return True
    deadline = time.monotonic() + 10
    while process.alive and time.monotonic() < deadline:
        time.sleep(0.02)
    return not process.alive


def test_each_line_is_given_and_added_to_the_log(tmp_path):
    log = tmp_path / "logs" / "a.log"
    script = r"printf '1%%\r2%%\r\n'; echo $WORD >&2; pwd; printf last; exit 3"
    status, lines = run(script, log, env={"WORD": "模型"}, cwd=tmp_path)
    assert (status, lines) == (3, ["1%", "2%", "模型", str(tmp_path), "last"])
    assert run("echo again", log) == (0, ["again"])
    assert log.read_text().splitlines() == [*lines, "again"]


def test_the_log_is_masked_and_the_caller_gets_the_lines_as_they_were(tmp_path):
    pem = r"-----BEGIN PRIVATE KEY-----\nMIIEvQ\n-----END PRIVATE KEY-----"
    _, lines = run(rf"printf 'run --api-key abc12345\n{pem}\n'", tmp_path / "log")
    assert lines[0] == "run --api-key abc12345"
    assert (tmp_path / "log").read_text() == "run --api-key ***\n***\n"


@pytest.mark.parametrize("then", ["wait", "exec >&- 2>&-; wait", "yes"])
def test_a_child_that_is_stopped_ends_with_its_own_children(then, tmp_path):
    log = tmp_path / "log"
    script = f"sleep 60 >/dev/null 2>&1 & echo $!; {then}"
    status, lines = run(script, log, should_stop=lambda: log.stat().st_size > 0)
    assert status is None and ends_soon(lines[0])


def test_what_a_child_leaves_running_is_ended_and_not_waited_for(tmp_path):
    status, lines = run("sleep 600 & echo $!", tmp_path / "log")
    assert status == 0 and ends_soon(lines[0])


def test_a_child_ends_when_its_parent_is_killed():
    code = "from dsv4lab.base import children\n"
    code += "with children.tied(['sh', '-c', 'echo $$; exec sleep 60']) as child: child.wait()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pid = parent.stdout.readline()
        parent.kill()
    assert ends_soon(pid)
