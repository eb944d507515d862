#!/usr/bin/env bash
# Starts vLLM {{ version }} with stack.patch, and with the settings of the profile {{ name }}.
#
#   MODEL_DIR=/path/to/weights ./start.sh [more flags for vLLM]
#   ./start.sh --prepare    # only checks this vLLM, and builds its patched tree
#
# PYTHON     the interpreter that has vLLM, by default python3
# PORT       by default {{ port }}
# LISTEN_ON  by default {{ host | one_line }}
# WORK_DIR   where the trees are kept, by default ~/.cache/vllm-stacks. You may delete it.
set -euo pipefail

refuse() { echo "$*" >&2; exit 2; }

here=$(cd "$(dirname "$0")" && pwd)
python=$(command -v "${PYTHON:-python3}") || refuse "There is no ${PYTHON:-python3}. Name vLLM's interpreter in PYTHON."
python=$(realpath --no-symlinks "$python")
weights=$(realpath --canonicalize-missing "${MODEL_DIR:-/no-model}")
work=$(realpath --canonicalize-missing "${WORK_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/vllm-stacks}")
mkdir -p "$work"
cd "$work"

export PATH="${python%/*}:$PATH"
{% for variable, value in env.items() %}
export {{ assignment(variable, value) }}
{% endfor %}

{% include "trees.txt" %}

# The patches were chosen by reading one source. On another, answers could be wrong with no error.
require_version() {
  local found
  found=$("$python" -c 'import importlib.metadata as m, sys; print(next((d.version for n in sys.argv[1:] for d in m.distributions(name=n)), "none"))' "${@:2}")
  [ "${found%%+*}" = "${1%%+*}" ] || refuse "This stack is for $2 $1, and $python has $found."
}

require_source() {
  local root found
  root=$(installed "$1" 2>/dev/null) || refuse "This stack needs $1, and $python has none."
  found=$(cd "$root" && find -L . -type f -name '*.py' ! -path '*/.*' ! -path './jit/build/*' -print0 |
    LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum)
  [ "$found" = "$2  -" ] || refuse "$root is another build of $1 than this stack was made for, or has been edited. Export the stack again from it."
}

{% for version, names in versions %}
require_version {{ version | quote }} {{ names | join(" ") }}
{% endfor %}
{% for package, checksum in sources.items() %}
require_source {{ package }} {{ checksum }}
{% endfor %}

build_overlay() {
{% if own_tables %}
  link_package aiter
{% endif %}
  local file
  while read -r file; do make_editable "$file"; done < <(sed -n 's|^diff --git a/.* b/||p' "$here/stack.patch")
  # A file that the patch gives whole takes the place of any that is installed.
  sed -n '/^diff --git /{s|.* b/||;h};/^new file mode /{g;p}' "$here/stack.patch" | xargs -r rm -f
{% if is_patched %}
  command -v patch >/dev/null || refuse "Install the program patch."
  patch --strip 1 --binary --fuzz 0 --forward --batch --quiet <"$here/stack.patch" ||
    refuse "stack.patch does not apply. Was it changed on its way here?"
{% endif %}
}

# Makes the folder $1 with the command that follows, unless it is there. It appears only when whole.
make_once() {
  [ ! -d "$1" ] || return 0
  local draft
  draft=$(mktemp -d "$work/draft.XXXXXX")
  (cd "$draft" && "${@:2}")
  chmod 755 "$draft"
  mv -T "$draft" "$1" 2>/dev/null || rm -rf "$draft"
}

short_checksum() { sha256sum | cut -c 1-12; }

[ "$(sha256sum <"$here/stack.patch")" = "{{ patch_checksum }}  -" ] ||
  refuse "stack.patch is not the one that was exported with this script. Copy it again, byte for byte."
overlay=$work/overlay-$({
  echo {{ patch_checksum[:12] }}
  for package in {{ packages | join(" ") }}; do stat -L -c '%n %Y' "$(installed "$package")/__init__.py"; done
} | short_checksum)
make_once "$overlay" build_overlay
[ "${1:-}" != --prepare ] || exit 0

{% include "supplied.txt" %}
[ -f "$weights/config.json" ] || refuse Set MODEL_DIR to the folder that holds {{ model | quote }}, with its config.json.
{% if gpu %}
gpus=$(rocminfo 2>/dev/null | grep -o '\bgfx[0-9a-f]\{3,4\}\b' | sort -u | xargs || true)
[[ -z $gpus || " $gpus " = *" {{ gpu }} "* ]] || refuse "This stack is patched for {{ gpu }}, and this machine has $gpus."
{% endif %}
host=${LISTEN_ON:-{{ host | quote }}}
{% if not allow_open_server %}
[[ $host =~ ^(127\.[0-9.]+|::1|localhost)$ || -n ${VLLM_API_KEY:-} ]] ||
  refuse "On $host anyone who can reach this machine could use the server. Export VLLM_API_KEY."
{% endif %}
model=$work/model-$({ echo "$weights $overrides"; ls "$weights"; cat "$weights/config.json"; } | short_checksum)
make_once "$model" link_model .

export PYTHONPATH="$overlay${PYTHONPATH:+:$PYTHONPATH}"
{% for variable, path in tables.items() %}
export {{ variable | quote }}="$overlay/"{{ path | quote }}
{% endfor %}
{% for line in alarms %}
echo {{ line | one_line | plain_quote }} >&2
{% endfor %}
{% if clears_offload %}
"$python" "$here/files/clear_offload.py"
{% endif %}
exec {{ command }} \
  "$@"
