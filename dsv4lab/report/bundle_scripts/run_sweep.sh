#!/usr/bin/env bash
# Stop start_server.sh first: the sweep restarts a server of its own for each value.
set -euo pipefail
here=$(cd "$(dirname "$0")/.." && pwd)
exec dsv4lab run "$here/profile.yaml" --only download,patches,topk_sweep --out "$here/outputs" "$@"
