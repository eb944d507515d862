# What is said of a trace. Each sentence has its line in zh.yaml.

gpu_time: >-
  The GPU was busy for {busy_ms:,.1f} ms ({share:.0%}) and idle for {idle_ms:,.1f} ms, over
  {launches:,} launches.
cpu_time: >-
  This trace has no GPU kernels, so its times are those of operators on the CPU: {busy_ms:,.1f} ms
  ({share:.0%}) in {launches:,} calls, and {idle_ms:,.1f} ms between them.
unprofiled: >-
  With the profiler off the same work took {ms:,.1f} ms, of which these kernels are {share:.0%}.

outside_graphs: The kernels outside its graphs took {busy_ms:,.1f} ms. That is only a part of the work.
lacks_graphs: >-
  The trace has launches of graphs and not their kernels, which some releases of ROCm do not record.
  Capture it with enforce-eager, or on a newer image.

gpu_limit: The GPU is the limit.
cpu_limit: >-
  The launching CPU is the limit: the GPU waited {starved_ms:,.1f} ms for its launches. {cure}
without_graphs: Capture graphs, by leaving out enforce-eager, before you speed up any kernel.
with_graphs: Graphs are already replayed, so try async-scheduling, or speculation for fewer steps.
no_limit: >-
  The trace does not show what the limit is. Only {starved_ms:,.1f} ms of the idle time is a wait
  for launches. Look at the gaps in Perfetto.

largest: "The largest path is {path}, with {share:.0%} of the time. {advice}"
on_a_cpu: On a CPU, try another dtype, and more cores. The patches and tables are for ROCm.
add_rules: No rule places these kernels. Add your own, in a file of rules.

pause: >-
  One gap of {pause_ms:,.1f} ms is left out of that verdict. There may have been no request, or work
  that is not in this trace, or a kernel being compiled.
stacks_cost: >-
  Recording Python stacks slows the CPU, so this trace overstates the GPU's idle time. Notebook 09b
  also times the work with the profiler off.
by_name: >-
  Graphs replayed {share:.0%} of the time. Their kernels are placed by name alone, so a generic one
  counts as gemm or other. With enforce-eager, all are placed by their stacks.
no_stacks: The trace has no Python stacks, so generic kernels are placed by operator and name alone.
left_out: "Left out, since they have no kernels: {files}."
same_rank: Several files have the same rank. If they are different captures, read them one by one.
devices: "{file} has {count} GPUs, and the busiest is shown."
