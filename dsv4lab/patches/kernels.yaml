# The Triton kernels of runtime/fast/. Each has a function of the same name in runtime/fast/cases.py.
#
#   replaces  the first of these functions that a vLLM has: file, name, and the launcher for it.
#             A launcher's parameters must begin with those of the function. A fourth item is a
#             call that some patch must make.
#   sizes     the numbers of tokens at which it is tried. A call goes by the nearest one.
#   tiles     the choices. Each must compile for gfx942 and gfx950, within their shared memory.
sparse_prefill:
  replaces:
    - [_dsv4lab/sparse_attention.py, prefill, attention.prefill]
    - [&sparse v1/attention/ops/rocm_aiter_mla_sparse.py, rocm_sparse_attn_prefill, adapters.sparse_prefill]
  sizes: &prompts [256, 8192]
  tiles:
    - {HEADS: 64, KEYS: 64, num_warps: 8, num_stages: 1}
    - {HEADS: 64, KEYS: 32, num_warps: 4, num_stages: 1}
    - {HEADS: 32, KEYS: 64, num_warps: 4, num_stages: 1}
    - {HEADS: 32, KEYS: 32, num_warps: 4, num_stages: 2}
sparse_decode:
  replaces:
    - [_dsv4lab/sparse_attention.py, decode, attention.decode]
    - [*sparse, rocm_sparse_attn_decode, adapters.sparse_decode]
  sizes: &batches [8, 64]
  tiles:
    - {HEADS: 16, KEYS: 32, PARTS: 8, num_warps: 4, num_stages: 1}
    - {HEADS: 64, KEYS: 32, PARTS: 16, num_warps: 8, num_stages: 1}
    - {HEADS: 64, KEYS: 32, PARTS: 2, num_warps: 8, num_stages: 1}
    - {HEADS: 32, KEYS: 16, PARTS: 4, num_warps: 4, num_stages: 1}
mhc_pre:
  replaces:
    - [_dsv4lab/mhc.py, pre, mhc.pre]
    - [model_executor/layers/mhc.py, MHCPreOp.forward_hip, adapters.mhc_pre]
  sizes: &any [8, 256, 8192]
  tiles: &collapse
    - {TOKENS: 64, DEPTH: 64, PARTS: 4, num_warps: 4, num_stages: 3}
    - {TOKENS: 16, DEPTH: 128, PARTS: 64, num_warps: 4, num_stages: 2}
mhc_post:
  replaces:
    - [_dsv4lab/mhc.py, post, mhc.post]
    - [model_executor/layers/mhc.py, MHCPostOp.forward_hip, adapters.mhc_post]
  sizes: *any
  tiles:
    - {BLOCK: 2048, num_warps: 4}
    - {BLOCK: 1024, num_warps: 2}
mhc_head:
  replaces:
    - [_dsv4lab/mhc.py, head, mhc.head]
  sizes: *any
  tiles: *collapse
norms:
  replaces:
    - [_dsv4lab/qnorm_rope.py, norms, qnorm_rope.norms, qnorm_rope.norms(]
  sizes: *any
  tiles:
    - {num_warps: 2}
insert:
  replaces:
    - [_dsv4lab/qnorm_rope.py, insert, qnorm_rope.insert]
    - [models/deepseek_v4/attention.py, torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert, adapters.insert]
  sizes: *any
  tiles:
    - {HEADS: 16, num_warps: 4}
    - {HEADS: 4, num_warps: 2}
indexer_prefill:
  replaces:
    - [_dsv4lab/indexer_logits.py, prefill, indexer.prefill]
    - [*sparse, rocm_fp8_mqa_logits, adapters.indexer_prefill]
  sizes: *prompts
  tiles:
    - {TOKENS: 4, KEYS: 64, num_warps: 8, num_stages: 3}
    - {TOKENS: 2, KEYS: 64, num_warps: 4, num_stages: 2}
    - {TOKENS: 1, KEYS: 128, num_warps: 4, num_stages: 2}
indexer_decode:
  replaces:
    - [_dsv4lab/indexer_logits.py, decode, indexer.decode]
    - [*sparse, rocm_fp8_paged_mqa_logits, adapters.indexer_decode]
  sizes: *batches
  tiles:
    - {KEYS: 64, num_warps: 4}
    - {KEYS: 128, num_warps: 4}
topk:
  replaces:
    - [_dsv4lab/row_topk.py, select, topk.select]
  sizes: *any
  tiles:
    - {BLOCK: 256, num_warps: 1}
    - {BLOCK: 2048, num_warps: 8}
output_projection:
  replaces:
    - [_dsv4lab/grouped_projection.py, einsum, projection.einsum]
  sizes: *any
  tiles:
    - {ROWS: 64, num_warps: 4}
compressor_gemm:
  replaces:
    - [model_executor/layers/utils.py, cublas_gemm_bf16_bf16_fp32, projection.to_float32]
  sizes: *any
  tiles:
    - {TOKENS: 128, COLUMNS: 128, DEPTH: 64, num_warps: 8, num_stages: 3}
    - {TOKENS: 128, COLUMNS: 128, DEPTH: 64, num_warps: 4, num_stages: 2}
    - {TOKENS: 16, COLUMNS: 16, DEPTH: 256, num_warps: 2, num_stages: 3}
router:
  replaces:
    - [model_executor/layers/fused_moe/router/fused_topk_bias_router.py, fused_topk_bias, topk.route]
  sizes: *any
  tiles:
    - {num_warps: 1}
experts:
  replaces:
    - [model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py, UnfusedOAITritonExperts.apply, adapters.unfused_experts]
  sizes: *any
  tiles:
    - {PAIRS: 16, COLUMNS: 128, DEPTH: 128, num_warps: 4, num_stages: 3}
    - {PAIRS: 64, COLUMNS: 128, DEPTH: 64, num_warps: 4, num_stages: 3}
    - {PAIRS: 256, COLUMNS: 128, DEPTH: 64, num_warps: 8, num_stages: 2}
    - {PAIRS: 128, COLUMNS: 128, DEPTH: 64, num_warps: 4, num_stages: 3}
    - {PAIRS: 256, COLUMNS: 128, DEPTH: 32, num_warps: 8, num_stages: 4}
