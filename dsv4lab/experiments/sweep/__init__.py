"""A sweep of one setting: for each value a restart, needles and cold timings.

    # topk_sweep: {values: [64], lengths: [512, 2K], depths: [0, 0.5]}, and the model's own is 512
    (series,) = sweep.measure(lab)  # 2 restarts and 8 needles. Each arm gives one series
    series.frontier()               # the smallest value that passes: {512: "64", 2048: "512"}
    sweep.conclude([series])        # "Use index_topk 512 at 512, 2K tokens."

design.py plans a sweep, running.py measures it, and series.py holds its results. analysis.py and
indexer.py say what they mean, and checks.py whether all that was planned was judged.
"""

from dsv4lab.experiments.sweep.concluding import conclude
from dsv4lab.experiments.sweep.design import arms
from dsv4lab.experiments.sweep.exhibits import show, trials
from dsv4lab.experiments.sweep.running import measure
from dsv4lab.experiments.sweep.studies import published

__all__ = ["arms", "conclude", "measure", "published", "show", "trials"]
