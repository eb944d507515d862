# The canary's shapes: what differs from canary_config.json, and about how many bytes a layer takes.
# A change to a shape or to a token changes the weights: see RECIPE in made.py.
shapes:
  canary-full:
    config: {}
    layer_bytes: 3_570_000_000
  canary-small:
    config: &narrow
      hidden_size: 1280 # the least that AITER's mHC takes on both gfx942 and gfx950
      q_lora_rank: 256
      o_lora_rank: 256
      moe_intermediate_size: 512
    layer_bytes: 295_000_000
  canary-tiny:
    config:
      <<: *narrow
      num_attention_heads: 4
      o_groups: 2
      index_n_heads: 4
      n_routed_experts: 16
    layer_bytes: 24_600_000
  canary-deep: # the real model's layers, so a block of its KV cache has the real size
    config:
      <<: *narrow
      moe_intermediate_size: 1024 # 128 for each of eight ranks
      n_routed_experts: 16
      num_hidden_layers: 43
      compress_ratios: [
        0, 0,
        4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
        4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
        4,
      ]
    layer_bytes: 64_000_000

# The drafters that a checkpoint can hold, by vLLM's name for the method, and their layers.
drafter_layers: {mtp: 1, dspark: 3}

# The milestones that vLLM logs only when it loads a drafter. A canary with none is not held to them.
drafter_milestones:
  - DSpark draft model loaded
  - draft model loaded
  - Loading drafter model

# With these names, vLLM's deepseek_v4 chat format gives the tokens that the miniature knows.
special_tokens:
  <bos>: <｜begin▁of▁sentence｜>
  <eos>: <｜end▁of▁sentence｜>
  <user>: <｜User｜>
  <assistant>: <｜Assistant｜></think>

# The tokens that circuits.py is wired to. They end the vocabulary.
probe_tokens:
  - <gauge>
  - <routed clamp>
  - <shared clamp>
  - <window sink>
  - <compressed sink>
  - <window rope>
  - <compressed rope>
  - <causal>
  - <indexer>
  - <strong key>
  - <weak key>

# Flags that ask for what the canary lacks, or that would change its tokens or their logprobs.
unfit_flags:
  - enable-lora
  - lora-modules
  - revision
  - code-revision
  - tokenizer
  - tokenizer-revision
  - chat-template
  - hf-overrides
  - hf-config-path
  - skip-tokenizer-init
  - max-logprobs
  - logprobs-mode
  - logits-processors
  - override-generation-config
