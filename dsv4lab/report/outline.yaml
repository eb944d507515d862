# How the report and a draft present each stage. Every sentence has its line in zh.yaml.
#
#   about  what the stage does, for a newcomer
#   leads  its main exhibits. The first figure among them stands for the run, and other tables are
#          folded. A stage that is not listed leads with its first figure.
stages:
  environment: {leads: [table-differences, table-versions]}
  download: {leads: []}
  patches:
    about: A patch is a small change to a copy of vLLM. The installed package is never edited.
    leads: []
  canary:
    about: >-
      The canary is a small DeepSeek-V4 whose right answers are known, so it tests the stack before
      any download.
    leads: [figure-errors, table-checks]
  launch:
    about: >-
      Before anything is measured, the server must list its model and answer a short question.
    leads: [text-command, table-flags, table-startup, table-gates]
  needle:
    about: >-
      In a needle test, a made-up key is hidden in a long prompt, and the model is asked for it.
    leads: [figure-heatmap]
  audit:
    about: >-
      The audit looks for a condition, such as a length or a load, under which answers go wrong.
    leads: [figure-replies, table-checks]
  accuracy:
    about: Accuracy is judged by the model's likeliest tokens on fixed texts, and by a benchmark.
    leads: [figure-distances, table-scores]
  tool_calls:
    about: The model is offered tools, and must call the right one with the right arguments.
    leads: [figure-rates]
  load:
    about: >-
      Requests are sent at the same time. TTFT is the wait for a reply's first token, and tok/s is
      tokens a second.
    leads: [figure-curves, figure-by_rate, table-prefill]
  topk_sweep:
    about: >-
      Keys are hidden in long prompts, and asked for at each value of one setting. That is usually
      index_topk, which limits how much of a prompt the model's indexer keeps for attention.
    leads: [figure-matrix, figure-coverage, figure-timing, table-recommendation]
  profiling:
    about: >-
      A profiler times each part of the model while it reads a prompt (prefill) and while it writes
      (decode).
    leads: [figure-shares]
  tuning:
    about: Each combination of settings is started, checked for right answers, and put under load.
    leads: [figure-trade_off, table-points]
  gemms:
    about: AITER's tuner picks the fastest kernel for each shape of matrix product.
    leads: []
  negative_cases:
    about: These failures are kept on record, so that others can recognise them.
    leads: [table-cases]

# A draft's sections, in the order of the DSW study.
#
#   hint   a comment for the author
#   holds  stages, and other names. Those that a run lacks are left out. `own` is the user's stages.
sections:
  - title: Environment
    hint: Say why you chose this machine and this model.
    holds: [facts, environment]
  - title: Problems
    hint: Tell what went wrong first, and how you found the cause.
    holds: [notes.problems, "patches.patches[status=needed].id,reason", failures]
  - title: Patches
    hint: Explain any patch of your own.
    holds: [patches, notes.patches]
  - title: Launch
    hint: Point out the flags that matter.
    holds: [launch]
  - title: Correctness
    hint: Say which lengths you need, and whether they pass.
    holds: [canary, needle, audit, accuracy, tool_calls, notes.correctness]
  - title: Sweep
    hint: Say which value you chose, and what it costs.
    holds: [topk_sweep, tuning, own]
  - title: Negative cases
    hint: Add the dead ends that would cost a reader time.
    holds: [negative_cases]
  - title: Bottlenecks
    hint: Say what you would try next.
    holds: [load, profiling, gemms, bottlenecks, notes.bottlenecks]
  - title: How to reproduce
    hint: Link to your bundle, which `dsv4lab bundle RUN` writes.
    holds: [command, notes.reproduce]
