# The DSW study names speculation as a next step. DeepSeek-V4-Flash ships one MTP layer as its drafter.
extends: dsw
about: The profile dsw with speculative decoding, by the checkpoint's own MTP layer.

engine:
  flags:
    speculative-config: {method: mtp, num_speculative_tokens: 1}

tool_calls: # the same greedy requests with and without speculation
  speculation_toggle: {engine.flags.speculative-config: null}
  speculation_lengths: [8K]
