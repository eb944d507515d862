# Sourced by the other scripts. Installs uv into .tools/ and the locked environment into .venv/.
# shellcheck shell=bash
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
UV_VERSION=0.13.15
UV=$ROOT/.tools/bin/uv
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0

find_python() {
  for name in ${PYTHON:-python3 python3.12 python3.11 python3.13 python}; do
    "$name" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null &&
      return
  done
  echo "dsv4lab needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
  return 2
}

python=$(find_python)
if [[ "$("$UV" --version 2>/dev/null)" != "uv $UV_VERSION"* ]]; then
  echo "Installing uv into .tools/" >&2
  # Where only uv is told of a mirror, pip is told too.
  mirror=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-}}
  [ -z "$mirror" ] || export PIP_INDEX_URL=${PIP_INDEX_URL:-$mirror}
  # Debian ships pip and venv as separate packages, and either one will do.
  if "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m pip install --quiet --upgrade --target "$ROOT/.tools" "uv==$UV_VERSION" >&2
  else
    "$python" -m venv "$ROOT/.tools" && "$ROOT/.tools/bin/pip" install --quiet "uv==$UV_VERSION" >&2
  fi
fi

BIN=$ROOT/.venv/bin
identify='import sys; print(sys.base_prefix, sys.version)'
if [ ! -x "$BIN/python" ] ||
  { [ -n "${PYTHON:-}" ] && [ "$("$python" -c "$identify")" != "$("$BIN/python" -c "$identify")" ]; }; then
  echo "Installing the workbench into .venv/" >&2
  "$UV" venv --quiet --clear --no-project --python "$python" "$ROOT/.venv"
fi
# shellcheck disable=SC2086
locked=$("$UV" export --project "$ROOT" --quiet --frozen --no-emit-project --python "$python" \
  ${DSV4LAB_SYNC:---no-dev})
# `uv sync` would fetch from the lock's own addresses. This asks the machine's index for the same
# files, by their hashes.
from_index() {
  "$python" -I "$ROOT/dsv4lab/server/indexes.py" "$UV" pip install --python "$BIN/python" --no-deps "$@"
}
requirements=$(mktemp)
echo "$locked" >"$requirements"
from_index --require-hashes --compile-bytecode --requirements "$requirements" || failed=$?
rm "$requirements"
[ -z "${failed:-}" ] || exit "$failed"
# Building needs the index, and takes the command away for a moment, so it is done only on a change.
project=$(echo "$ROOT" && cat "$ROOT/pyproject.toml")
if [ ! -x "$BIN/dsv4lab" ] || [ "$project" != "$(cat "$ROOT/.venv/built-from" 2>/dev/null)" ]; then
  from_index --editable "$ROOT"
  echo "$project" >"$ROOT/.venv/built-from"
fi
# Every notebook's kernel imports the package, and Python may have been told to cache nothing.
"$BIN/python" -m compileall -q "$ROOT/dsv4lab" >&2 || true
