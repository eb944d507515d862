"""Tunes the GEMM shapes that AITER has no row for, and keeps the table only if the server gains.

A GEMM is a matrix product, and its shape is its sizes M, N and K. AITER looks each shape up in a
table, to pick a kernel. With no row, it takes a default kernel that may be slow.

    missing = gemms.collect(lab)        # the shapes with no row, the costliest first
    tuned = gemms.tune(lab, missing)    # AITER's own tuner finds a row for the first 32
    contest = gemms.verify(lab, tuned)  # the server is started with and without the rows
    gemms.conclude(lab, missing, tuned, contest)  # writes gemms.yaml, if the gain was confirmed
"""

from dsv4lab.experiments.gemms.collecting import collect
from dsv4lab.experiments.gemms.concluding import conclude
from dsv4lab.experiments.gemms.new_rows import listing, tune, write
from dsv4lab.experiments.gemms.verifying import restarts, verify

__all__ = ["collect", "conclude", "listing", "restarts", "tune", "verify", "write"]
