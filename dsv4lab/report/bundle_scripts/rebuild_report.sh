#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/workbench.sh"
exec "$dsv4lab" report --from "$here" --out "$here/outputs/rebuilt"
