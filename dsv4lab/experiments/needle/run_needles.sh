#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/workbench.sh"
exec "$dsv4lab" run "$here/profile.yaml" --url "${URL:-http://127.0.0.1:${PORT:-8000}}" --only needle --out "$here/outputs" "$@"
