#!/usr/bin/env bash
# Starts the server in the foreground, with this run's flags, config and patches.
set -euo pipefail
{% if not argv %}
echo "This run probed a server that someone else started. Give its address to the other scripts in URL." >&2
exit 2
{% elif patched is none %}
echo "This run started no server, so its patches are not known. run.sh chooses them for your vLLM." >&2
exit 2
{% else %}
{% include "supplied.txt" %}
here=$(cd "$(dirname "$0")/.." && pwd)
weights=$(cd "${MODEL_DIR:?Set MODEL_DIR to the folder with the weights}" && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
cd "$work"

{% include "trees.txt" %}

link_model model

mkdir overlay
cd overlay
{% if own_tables %}
link_package aiter
{% endif %}
for diff in "$here"/patches/*.diff; do
  [ -e "$diff" ] || continue
  file=$(sed -n '2s|^+++ b/||p' "$diff")
  make_editable "$file"
  [ "$(head -n 1 "$diff")" != "--- /dev/null" ] || rm -f "$file" # the diff is the whole file
  patch --strip 1 --fuzz 0 --forward --quiet <"$diff"
done
cd ..

export DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1
{% for variable, value in env.items() %}
export {{ assignment(variable, value) }}
{% endfor %}
export PYTHONPATH="$work/overlay${PYTHONPATH:+:$PYTHONPATH}"
{% for table in patched if table.variable %}
export {{ table.variable | quote }}="$work/overlay/"{{ table.path | quote }}
{% endfor %}
exec {{ argv | map("quote") | join(" ") }}
{% endif %}
