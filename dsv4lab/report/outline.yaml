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
