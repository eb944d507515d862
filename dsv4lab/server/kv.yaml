# The dimensions of DeepSeek-V4-Flash that size its caches, from its config.json.
flash:
  model_type: deepseek_v4
  num_hidden_layers: 43
  compress_ratios: [
    0, 0,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 0,
  ]
  head_dim: 512
  qk_rope_head_dim: 64
  index_head_dim: 128
  sliding_window: 128
  max_position_embeddings: 1048576

# A config with one of these keys has a cache that is not plain keys and values.
not_plain:
  - kv_lora_rank
  - attention_chunk_size
  - linear_attn_config
  - mamba_d_state
  - num_kv_shared_layers
