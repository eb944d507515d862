#!/usr/bin/env bash
# Sets everything up, both engines included, and runs the tests. The arguments are pytest's.
DSV4LAB_SYNC=--all-extras source "$(dirname "$0")/setup.sh"
cd "$ROOT"
"$BIN/dsv4lab" setup cpu mini
PATH=$BIN:$PATH exec "$BIN/pytest" --numprocesses 2 --dist loadfile "$@"
