#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")/.." && pwd)
exec dsv4lab report --from "$here" --out "$here/outputs/rebuilt"
