"""Files that more than one patch reads."""

SPARSE_OPS = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
MXFP4_ORACLE = "vllm/model_executor/layers/fused_moe/oracle/mxfp4.py"
TRITON_EXPERTS = "vllm/model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py"
