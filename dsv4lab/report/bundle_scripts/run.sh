#!/usr/bin/env bash
# Repeats the run, into outputs/. The arguments are those of `dsv4lab run`.
set -euo pipefail
{% include "supplied.txt" %}
source "$(dirname "$0")/workbench.sh"
exec "$dsv4lab" run "$here/profile.yaml" {{ only | map("quote") | join(" ") }} --out "$here/outputs" ${engine[@]+"${engine[@]}"} "$@"
