# What the canary's verdict can say. Each sentence has its line in zh.yaml, and stored runs
# hold it as it is written here.

# When it passes
passes: "The canary passes: {found} of {asked} needles, and a top-5 error of {error:.2f}."
probes_pass: "{right} of {asked} probes read as they should."
reached: The answers are also right in blocks that lie beyond {distance} of the KV pool.
same_with_drafts: With speculation the answers are the same, and drafts were accepted.
unseen: >-
  The canary tried no prompt beyond {tokens:,} tokens, no load from a CPU tier, no sampling and no
  tool call.

# When it fails
server_failed: The canary's server failed ({kind}). {what} {evidence} {fix}
lost_far: It was lost while it answered in blocks beyond {distance}.
no_answer: "Requests with no answer: {count}. The first: {error}"
no_logprobs: The server gave no logprobs, so its answers cannot be judged.
misread: A prompt of {expected} tokens was read as {served}, so suspect the tokenizer.
wrong: >-
  Asked {check} at {lengths} tokens, it found {found} of {asked} keys, with a top-5 error of
  {error:.2f} ({first:.2f} on the first token, {worst:.2f} on the worst needle).
rounding: Rounding gives about 0.05.
misreading: >-
  Asked {check}, the probe of {probe} read {readings}, where 1 is right. The first reading is the
  prefill's.
misplaced: >-
  The server's log does not show that blocks lay where the canary asked, so the KV pool was not
  examined up to {distance}. That needs the patch block_placement, which needs the engine's source.
  To do without, start a new run with canary.distances=[].
no_drafts: >-
  /metrics is missing or shows no accepted draft, though the probes' drafts should be right. So
  speculation does not work, or was not examined.

# Each way of asking, by its check's name. It fills {check} above.
alone: one at a time
cached: again from the cache
together: all at once
low top-k: at a low index_topk
near: in the first blocks of a second KV pool
far: in blocks beyond {distance}
speculation: with speculation

# What comes before each list of things to try
needed: "Try these patches, which are needed and not built:"
review: "Look at these patches, which could not be judged on this vLLM:"
built: "These patches run in that part:"
settings: "Try these settings, one at a time:"
