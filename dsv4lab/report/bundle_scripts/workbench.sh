# Sourced by the other scripts. Makes sure that `dsv4lab` is the version that wrote this bundle.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$here"
export DSV4LAB_HOME=$here DO_NOT_TRACK=1
# Only this command is taken from .venv/, so that python3 stays the engine's.
dsv4lab=$([ -x .venv/bin/dsv4lab ] && echo "$here/.venv/bin/dsv4lab" || echo dsv4lab)
if [ "$("$dsv4lab" --build 2>/dev/null)" != {{ version | quote }} ]; then
  echo "Installing dsv4lab {{ version }} into .venv/" >&2
  python3 -m venv .venv
  .venv/bin/pip install --quiet --disable-pip-version-check workbench/{{ wheel | quote }}
  dsv4lab=$here/.venv/bin/dsv4lab
fi
engine=()
[ -z "${PYTHON:-}" ] || engine+=(--set "engine.python=$PYTHON")
{% if is_local %}
[ -z "${MODEL_DIR:-}" ] || engine+=(--set "model.dir=$MODEL_DIR")
{% endif %}
