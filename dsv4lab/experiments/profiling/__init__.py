"""Captures a prefill and a decode through vLLM's own profiler, and shows where their time goes.

    records = profiling.capture(lab)       # {"prefill": ..., "decode": ...}, each with its trace
    traces = profiling.read(lab, records)
    traces["decode"].paths()[0]            # the path with the most time, such as moe, and its share
    profiling.conclude(lab, records, traces)

The server is started again with the profiler's flag. Its requests are never used as timings.
"""

from dsv4lab.experiments.profiling.capturing import capture
from dsv4lab.experiments.profiling.concluding import conclude
from dsv4lab.experiments.profiling.exhibits import figure, show
from dsv4lab.experiments.profiling.kernels import try_fast_kernels
from dsv4lab.experiments.profiling.reading import beside, read

__all__ = ["beside", "capture", "conclude", "figure", "read", "show", "try_fast_kernels"]
