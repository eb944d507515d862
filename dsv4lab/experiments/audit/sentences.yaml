# What the audit can say. Each sentence has its line in zh.yaml, and stored runs hold it as
# it is written here.

# Before it starts
time: Going by this run's needles, the prefills take about {time}.
more: >-
  A server without /tokenize gets one more prefill of each length. Confirming a miss, or narrowing
  down a finding, takes more requests of that size or smaller.

# The verdict
passes: "The audit found nothing wrong in {made} checks, with prompts of up to {longest:,} tokens."
unseen: >-
  It cannot see a rare fault, or a model that has only become less accurate. For that, use the
  accuracy notebook.
fails: "The server gives wrong answers. Findings: {count}."
finding: "{condition}, {evidence}. {advice}"
replay: "To send that again: dsv4lab audit --url URL --replay {path}"
still_wrong: "The stored request still goes wrong: {evidence}."
now_right: The stored request is now answered rightly. Only a whole audit shows that the server is.

# What each check asks
about short: a short needle, alone and greedy
about length: needles of each length, in the middle and at the start
about token_count: each remainder modulo 4; at and beside multiples of the window and the block
about cache: the same needles again, from the prefix cache
about streams: many needles at once, each with its own key
about sampling: many sampled stories, against a greedy one
about long_answer: one long sampled answer
about decode: the logprobs of decoding, against a prefill of the same tokens
about drafts: how many speculative tokens were accepted for the needles

# The condition, which starts a finding
when short: "Always, even for a short prompt of {tokens:,} tokens asked alone and greedily"
when story: When asked for free text, alone and greedily
when truncated: "At a prompt length of {tokens:,} tokens"
when often: >-
  Often at a prompt length of about {tokens:,} tokens, with no steady pattern ({count} of {asked}
  needles)
when random: "At random lengths ({count} of {asked} needles, too many for chance)"
when remainder: >-
  At prompt lengths with a remainder of {remainders} modulo 4, such as {tokens:,} tokens
when boundary: >-
  At a prompt length of exactly {tokens:,} tokens (a multiple of {step}, {off:+}), and not near it
when cache: "On a prefix cache hit, when a prompt of {tokens:,} tokens that was right cold is asked again"
when streams: "With {wrong} concurrent streams (not seen with {right})"
when streamed: When the reply is streamed, even in a single stream
when many: "With {streams} concurrent streams"
when many stories: "With {streams} concurrent streams of free text, even greedily"
when sampling: "When sampling at temperature {temperature} and top_p {top_p} (greedy is right)"
when long_answer: "Late in a long answer, after about {tokens:,} output tokens"
when writing: "When writing an answer of up to {tokens:,} tokens"
when logprobs: When asked for the logprobs of decoding
when decode: In decoding
when decode long: "In decoding after a prompt of about {tokens:,} tokens"
when decode streams: "In decoding among {streams} concurrent streams"
when drafts: With speculative decoding

# The evidence, which follows it
flawed: "the reply has {flaw}: {text}"
missed: "the key was {key}, and it answered {answer}"
cut_off: "the tokens ran out before any key: {answer}"
failed: "the request failed: {error}"
apart: >-
  the logprobs differ from a prefill of the same tokens at {count} of {steps} steps: first
  {decoded}, against {prefilled}
no_numbers: the logprobs are missing or are not numbers
rejected: "only {share:.0%} of {count:,} draft tokens were accepted, though the answers copy the prompt"

# The switch to try
try short: >-
  Try VLLM_ROCM_USE_AITER=0, and run `dsv4lab canary` and `dsv4lab patch status` on this stack.
try length: >-
  Try a higher index_topk, then VLLM_ROCM_USE_AITER=0, and look for indexer patches in `dsv4lab patch
  status`. A small model may also have reached its own limit.
try truncated: >-
  Raise --max-model-len, and turn off truncate_prompt_tokens or a proxy's own truncation.
try token_count: >-
  Try --enforce-eager, then another --block-size or --max-num-batched-tokens.
try cache: Try --no-enable-prefix-caching, or leave out --kv-offloading-size.
try streams: "Try --enforce-eager, then no --speculative-config, then --max-num-seqs {right}."
try streamed: Try without --tool-call-parser and --reasoning-parser, and without any proxy.
try sampling: >-
  Try another --moe-backend, since a missing SwiGLU clamp does this, then no --speculative-config.
try long_answer: Try without --speculative-config, then --enforce-eager.
try decode: Try --enforce-eager, then no --speculative-config.
try drafts: Try without --speculative-config, and measure GSM8K both ways.
try failed: Give the server's log to `dsv4lab diagnose`.

# Why a check, or a part of one, is skipped
hidden: An earlier finding would hide its result.
stopped: The audit stopped at a request with no answer.
not_longer: "Prompts beyond {tokens:,} tokens were not asked, since a shorter one went wrong."
too_long: "The server refused a prompt of {tokens:,} tokens: {error}"
over_limit: "A length of {tokens:,} is over the server's limit, so it was shortened to fit {limit:,}."
model_limit: >-
  A needle at the very start was found at {right:,} tokens, and not at {tokens:,}. That is so near the
  limit that it may be the model's own, and it was not judged.
no_chat: "The server refused a chat request, so completions were used: {error}"
evades: >-
  In chat the model gave no key at {tokens:,} tokens, and as a completion it found it. So from there
  on the needles were completions.
inexact: "These counts were not reached, or the server does not report its counts: {counts}."
no_cache: The prefix cache served no prompt.
one_stream: audit.streams is 1.
no_samples: audit.samples is 0.
no_prose: This model writes no free text.
ended: >-
  The model ended after {tokens:,} tokens, and what it wrote when forced on cannot be judged.
refused: "The server refused its request: {error}"
thinks: The model thinks although it was told not to, and wrote no text.
rambles: The model repeats whole sentences, at no fixed place. A weak one does that by itself.
no_drafts: /metrics showed too few drafts.
no_logprobs: The server gives no logprobs for a completion.

# What is too little for a finding
stray_misses: >-
  Needles that were missed, but not again with other keys: {count} of {asked}, at {places} tokens.
cached_misses: "Needles that were found cold and missed from the cache, too few to judge: {count}."
many_misses: >-
  Of {asked} needles, {count} were missed. That is more than a sound model misses, and may still be
  chance. Run `dsv4lab canary` on this stack, or ask more with `dsv4lab needle`.
stream_misses: >-
  Needles that were missed among other streams: {count} of {asked}. That is more than alone, but it
  may be chance.
unconfirmed_cache: >-
  The server does not report cached tokens, so the repeated prompts may not have met the cache.
slip: >-
  A sampled story had {flaw}. That did not come again among the 20 likeliest tokens, so it is taken
  for the model's own slip.
long_once: "One long answer had {flaw}, and two more did not."
