# The canary's sizes, by id: what differs from canary_config.json, and about how many bytes a layer
# takes. A change to a shape or to a token changes the weights: see RECIPE in canary.py.
sizes:
  canary-full:
    shape: {}
    layer_bytes: 3_570_000_000
  canary-small:
    shape: {hidden_size: 512, q_lora_rank: 128, o_lora_rank: 128, moe_intermediate_size: 256}
    layer_bytes: 66_000_000
  canary-tiny:
    shape:
      hidden_size: 256
      q_lora_rank: 128
      o_lora_rank: 128
      moe_intermediate_size: 256
      num_attention_heads: 4
      o_groups: 2
      index_n_heads: 4
      n_routed_experts: 16
    layer_bytes: 3_600_000

# With these names, vLLM's deepseek_v4 chat format gives the tokens that the miniature knows.
special_tokens:
  <bos>: <｜begin▁of▁sentence｜>
  <eos>: <｜end▁of▁sentence｜>
  <user>: <｜User｜>
  <assistant>: <｜Assistant｜></think>

# Flags that ask for what the canary lacks, or that would change its tokens or their logprobs.
unfit_flags:
  - speculative-config
  - spec-method
  - spec-model
  - spec-tokens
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
