# What a sweep's conclusion can say. Each sentence has its line in zh.yaml, and stored runs
# hold it as it is written here.

# Which value to use
use: Use {key} {value} at {lengths} tokens.
use_with_care: Use {key} {value} at {lengths} tokens. It is not safe at {unsafe}.
none_passed: At {lengths} tokens no value of {key} passed every trial.
too_few_answers: At {lengths} tokens too few answers came to judge any value.
in_window: >-
  At {lengths} tokens every needle is in the sliding window, so nothing is shown about index_topk.
  Add a depth nearer the start.

# The same in plain words, for the run's card
variant: "Variant “{arm}”: {line}"
found_all: The model found every hidden key with {key} {choices}.
at: "{value} at {lengths} tokens"
and: "{first}; {second}"
others_missed: Some other values missed keys.
nothing_shown: At {lengths} tokens the trials decide nothing.
seems_sound: A small part of the prompt was enough, which suggests that the indexer picks well.
seems_suspect: It has to keep much of the prompt, which suggests that the indexer picks badly.

# Which value is the fastest
fastest: "{what}: the lowest observed is with {key} {value}, {gain}. Verdict: {verdict}."
gain: "{lower:.1%} lower than with {rival}"
prefill_gain: "{lower:.1%} lower than with {rival} (effective prefill {higher:.1%} higher)"
too_few_runs: "{what}: the lowest observed is with {key} {value}. Verdict: too few runs."
within_noise: >-
  {what}: no difference. No setting is fastest beyond the noise and the drift of {drift:+.0%}.
not_confirmed: >-
  {what}: no difference. {key} {value} looked faster, and fresh restarts did not confirm it.

# The indexer's health
sound: >-
  Recall holds at low coverage: every key was found at {length} tokens with {coverage:.2g} of the
  context kept. That is evidence, not proof, that the indexer is sound.
suspect: >-
  Recall needs high coverage: it missed at {length} tokens with {coverage:.4g} of the context kept.
  That is evidence, not proof, that the indexer is suspect, and that a higher index_topk only hides
  it.
not_coverage: >-
  Recall held at low coverage and missed at a higher one, so coverage does not explain the misses.
not_selection: >-
  Keys were missed with the whole context kept, so the indexer's selection is not the cause.
cannot_tell: >-
  These cells cannot tell a sound indexer from a weak one. Add a value whose coverage is about 1/8
  at the longest length.
every_value_missed: >-
  At {length} tokens every value missed, so the indexer cannot be judged. Add a value that keeps the
  whole context.
too_few_misses: >-
  At {length} tokens the misses are few enough to be chance, so the indexer cannot be judged. Raise
  topk_sweep.repeats.
too_short: >-
  Recall held at low coverage, but at {length} tokens a weak indexer can do that too. Add a length of
  2K or more.
boundary: >-
  At {length} tokens the boundary lies between coverage {low:.4g}, the highest that missed, and
  {high:.4g}.

# Warnings
idle_indexer: >-
  The indexer was not tried: with index_topk {topk} it keeps everything up to {tokens:,} tokens. Add a
  longer length.
redundant: >-
  index_topk {values} all keep the whole context up to {length} tokens, so a difference between them
  there cannot come from sparser attention.
not_monotonic: "Not monotonic at {length} tokens: {passed} passed, and the larger {missed} missed."
profiled: >-
  The baseline, {value}, comes from an earlier run with a profiler attached, which may have slowed
  it.
