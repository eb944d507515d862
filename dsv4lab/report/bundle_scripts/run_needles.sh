#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")/.." && pwd)
exec dsv4lab run "$here/profile.yaml" --url "${URL:-http://127.0.0.1:${PORT:-8000}}" --only needle --out "$here/outputs" "$@"
