#!/usr/bin/env bash
# Stop start_server.sh first: the sweep restarts a server of its own for each value.
set -euo pipefail
{% include "supplied.txt" %}
source "$(dirname "$0")/workbench.sh"
exec "$dsv4lab" run "$here/profile.yaml" --only download,patches,topk_sweep --out "$here/outputs" ${engine[@]+"${engine[@]}"} "$@"
