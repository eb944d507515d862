about: >-
  A real index_topk sweep on any machine, on a miniature of the DeepSeek-V4 architecture with a
  sound and a weak indexer. It shows a mechanism, and says nothing of the real model's thresholds.

model:
  source: miniature
  id: mini-sound
  stand_in: true
  from_variables: false

engine:
  kind: transformers
  install: transformers
  flags:
    device: cpu
    dtype: float32
  start_timeout_s: 3min
  health_timeout_s: 30

requests:
  timeout_s: 2min

gates:
  questions:
    - {ask: "What is the capital of France?", expect: Paris}
    - {ask: "What is 17 x 23?", expect: 391}

# The miniature knows only this task, style and filler.
needle:
  task: single
  style: chat
  language: en
  lengths: [512, 1K, 2K, 4K]
  depths: [0, 0.5, 1]
  max_tokens: 16
  seed: 1

audit: # for its notebook, or --only audit
  lengths: [1K, 4K]
  streams: 2

topk_sweep:
  values: [16, 256, 1024]
  lengths: [1K, 2K, 4K]
  depths: [0, 0.5]
  repeats: 2
  timing_lengths: [2K]
  arms:
    sound: {model.id: mini-sound}
    weak: {model.id: mini-weak, topk_sweep.timing_lengths: []}

negative_cases:
  wrong_key:
    about: With the weak indexer and a low index_topk, the server answers 200 with a wrong key.
    provoke: needle
    set: {model.id: mini-weak, model.overrides.index_topk: 16}
    tokens: 4K
    depth: 0
    expect: wrong_answer
