#!/bin/sh
set -eu
python3 "$(dirname "$0")/clear_offload.py"
python3 "$(dirname "$0")/readiness.py" "$(dirname "$0")/readiness.json" &
exec vllm serve "$@"
