#!/usr/bin/env bash
# Sets everything up and runs the quick tests, or with --all every test. Other arguments are pytest's.
DSV4LAB_SYNC=--all-extras source "$(dirname "$0")/setup.sh"
cd "$ROOT"
chosen=(-m "not slow")
if [ "${1:-}" = --all ]; then
  chosen=()
  shift
fi
"$BIN/dsv4lab" setup cpu mini
# Tests often wait for a server or a kernel, so three workers keep two cores busier than two do.
PATH=$BIN:$PATH exec "$BIN/pytest" --numprocesses 3 --dist loadfile --no-loadscope-reorder \
  ${chosen[@]+"${chosen[@]}"} "$@"
