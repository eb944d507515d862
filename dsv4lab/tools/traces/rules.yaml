# Where a kernel belongs. The first rule that matches decides, and a user's rules come before these.
#
#   path     where its time is counted
#   kernel   a regular expression that is searched for in the kernel's name, in any case
#   frame    the same, for each operator and Python frame around its launch. A frame reads as
#            vllm/model_executor/layers/mhc.py(52): mhc_pre
#   advice   what addresses this path. The first that a path has is shown
#
# A kernel of a replayed graph has no frames. On a CPU, each operator is taken for a kernel.

# Kernels whose name says what they do
- path: copy
  kernel: ^Mem(cpy|set)|__amd_rocclr_(copy|fill)Buffer
  advice: Check how much kv-offloading-size moves between the CPU and the GPU, and try without it.
- path: communication
  kernel: nccl|rccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce|^gloo
  advice: >-
    A rank that waits for another counts here too, so compare the ranks. Then try a lower
    tensor-parallel-size.
- path: compressor
  kernel: kv_compress|save_partial_states|compress_gather|finalize_norm_rope_quant_store
  advice: >-
    vLLM 0.20 needs the patch cuda_assumptions on ROCm, which runs the compressor's GEMM in torch.
    Later releases do not, so upgrade.
- path: mhc
  kernel: mhc|hc_head|hc_prenorm|sinkhorn
  advice: >-
    On ROCm, mHC may run in torch: up to vLLM 0.23 through the patch mhc_fallback. Try
    fast_kernels (`dsv4lab fast-kernels`), or a later vLLM and AITER, which have fused kernels too.
- path: sparse_mla
  kernel: >-
    sparse_attn_(prefill|decode|fwd)|sparse_mla|mla_sparse|flash_?mla|dequantize_and_gather_k|swa_indices|topk_ragged|to_ragged|global_topk|topk_lens|c128a
  advice: >-
    On ROCm, vLLM 0.20 runs it in torch (the patches sparse_prefill_fallback and
    sparse_decode_fallback), so try fast_kernels (`dsv4lab fast-kernels`), or upgrade. From 0.22, those
    or a pack's sparse_prefill_tile can speed up prefill. A lower index_topk is less work, if the needles still pass.
- path: indexer
  kernel: indexer|mqa_logits|top_?k_?per_?row|persistent_topk|prefill_topk
  advice: >-
    On ROCm, vLLM 0.20 scores and selects in torch (the patches indexer_cache_assert and
    topk_fallback), so try fast_kernels (`dsv4lab fast-kernels`), or upgrade to 0.22 or later.
    The patch deterministic_topk adds a sort for each layer.
- path: moe
  kernel: >-
    (?<![a-z])f?moe(?![a-z])|MoeSorting|matmul_ogs|finalize_matmul|_routing|bitmatrix|_topk_forward|topk_?(softmax|softplus|gating)|grouped_topk
  advice: >-
    Try fast_kernels (`dsv4lab fast-kernels`), or another moe-backend. On gfx942, triton
    needs a pack's fused_silu_routing, and its
    ogs_tile_geometry helps when each expert gets few tokens.
- path: attention
  kernel: >-
    paged_attention|unified_attention|fmha|flash_?(attn|fwd)|cpu_attention|cpu_attn|reduce_segments|reshape_and_cache|store_kvcache|scaled_dot_product
  advice: Try another attention-backend. This is dense attention, which DeepSeek-V4 does not use.

# Generic kernels, by the code that launched them. What lies inside another path comes before it
- {path: communication, frame: 'device_communicators/|c10d::'}
- {path: mhc, frame: '\bmhc\w*\.py|kernels/mhc/|::mhc|hc_head|: hc_(pre|post)$'}
- {path: compressor, frame: 'compressor\w*\.py'}
- {path: indexer, frame: 'indexer\w*\.py|nn\.Module: \w*Indexer|attn_indexer|mqa_logits|row_topk|topk_order'}
- path: gemm
  frame: >-
    scaled_mm|gemm_a8w8|layers/linear\.py|unquantized_gemm|grouped_projection|fp8_einsum|inv_rope|cublas_gemm|compressor_kv_score|: _get_logits$
  advice: >-
    On ROCm, look in the log for shapes with no tuned config. Notebook 09d tunes those, and
    patches.gemm_tables names the result.
- {path: moe, frame: 'fused_moe/|moe_forward|nn\.Module: \w*MoE'}
- path: norm_rope
  frame: 'qnorm_rope|layernorm\.py|rms_?norm|rotary_embedding|/rope\.py'
  advice: >-
    On ROCm, vLLM up to 0.23 runs these in torch (the patch qnorm_rope_insert_fallback or
    mla_cache_format). Later releases fuse them, and so does fast_kernels (`dsv4lab fast-kernels`).
- {path: sparse_mla, frame: '_forward_(prefill|decode)$|sparse_attn_(prefill|decode)|sparse_swa|mla_sparse|sparse_mla'}
- {path: attention, frame: 'unified_attention|unified_kv_cache|radix_attention|attention/backends/'}

# Generic kernels whose frames say nothing, by name
- {path: norm_rope, kernel: 'rms_?norm|layer_?norm|rotary|(?<![a-z])rope|insert_k'}
- {path: gemm, kernel: 'gemm|gemv|^Cijk_|nvjet|cutlass|wvSplitK|LLMM1|matmul|dequantise_blocks|group_(scaled|fp8)_quant|aten::(add|b)?mm$|aten::linear|onednn_mm'}
- {path: copy, kernel: 'aten::(copy_|cat)$'}
