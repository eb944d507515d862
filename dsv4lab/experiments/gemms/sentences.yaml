# What the tuning of GEMMs can say. Each sentence has its line in zh.yaml.

counts: "Shapes with no row: {missing}. Tuned: {tuned}."
none_missing: >-
  No log or trace shows a block-scaled FP8 GEMM that lacks a row. If AITER's log is silenced, run
  notebook 09b with enforce-eager first.
out_of_time: "Shapes that gemms.budget_s left no time for: {count}. Run the notebook again to go on."
timed_out: "Shapes on which the tuner hung: {count}. Run the notebook again to retry them."
no_kernel: "Shapes with no kernel within gemms.err_ratio: {count}."
kept: >-
  The table is kept: {old:.4g} became {new:.4g} tok/s at streams = {streams}. Fresh restarts confirmed
  it, and the audit found no fault.
no_gain: >-
  The table is not kept: {new:.4g} against {old:.4g} tok/s at streams = {streams}. Fresh restarts did not
  confirm a gain of 5% or more.
faulty: "The table is not kept. The server failed {rows}: {fault}"
not_judged: The table is not kept, since the server is not known to be right with it.
