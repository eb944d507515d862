#!/usr/bin/env bash
# Sets everything up and runs the study. The arguments are those of `dsv4lab run`.
source "$(dirname "$0")/setup.sh"
exec "$BIN/dsv4lab" run "$@"
