#!/bin/bash
# Plants one wrong diff among 20 differences, and bisects them on real vLLM with the cpu profile.
#
#     scripts/bisect_on_cpu.sh FOLDER [OPTIONS OF dsv4lab bisect]
#
# Three of the four diffs only add a comment. The third gives RMSNorm a large epsilon.
set -euo pipefail
mkdir -p "$1"
cd "$1"
shift

diff_of() { # FILE, the line that is there, and the lines in its place
    printf -- '--- a/%s\n+++ b/%s\n@@ -1,1 +1,%s @@\n-%s\n' "$1" "$1" $(($# - 2)) "$2"
    printf -- '+%s\n' "${@:3}"
}
licence="# SPDX-License-Identifier: Apache-2.0"
layers=vllm/model_executor/layers
diff_of $layers/activation.py "$licence" "$licence" "# Tidied." >01-activation.patch
diff_of $layers/linear.py "$licence" "$licence" "# Tidied." >02-linear.patch
diff_of $layers/layernorm.py "        self.variance_epsilon = eps" \
    "        self.variance_epsilon = max(eps, 1.0)" >03-layernorm.patch
diff_of $layers/logits_processor.py "$licence" "$licence" "# Tidied." >04-logits.patch

cat >good.yaml <<'YAML'
extends: cpu
needle: {lengths: [512], compare_cached: false}
YAML
cat >bad.yaml <<'YAML'
extends: good
model:
  overrides: {attention_dropout: 0.1}
engine:
  flags:
    max-model-len: 4K
    max-num-seqs: 8
    max-num-batched-tokens: 256
    kv-cache-memory-bytes: 512MiB
    block-size: 64
    enable-prefix-caching: false
    seed: 7
    max-logprobs: 10
    disable-log-stats: true
    generation-config: vllm
    enable-request-id-headers: true
  env:
    VLLM_LOGGING_COLOR: 0
    VLLM_HTTP_TIMEOUT_KEEP_ALIVE: 10
    TOKENIZERS_PARALLELISM: "false"
patches:
  enable: []
  files: [01-activation.patch, 02-linear.patch, 03-layernorm.patch, 04-logits.patch]
YAML
dsv4lab bisect good.yaml bad.yaml --out . "$@"
