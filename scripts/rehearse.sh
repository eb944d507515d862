#!/usr/bin/env bash
# Runs a GPU profile with the canary on an emulated gfx942, on this CPU or NVIDIA GPU.
# The arguments are those of `dsv4lab run`; --help lists a few more. See docs/rehearsal.md.
here=$(cd "$(dirname "$0")" && pwd)
if [ -z "${WORKBENCH_PYTHON:-}" ]; then
  source "$here/setup.sh"
  WORKBENCH_PYTHON=$BIN/python
fi
PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH} exec "$WORKBENCH_PYTHON" "$here/rehearsal/rehearse.py" "$@"
