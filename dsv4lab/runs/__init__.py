"""Records out: the run folder is the only state."""

from dsv4lab.runs.folder import Run, every_run, find_run, unreadable_runs
from dsv4lab.runs.records import Records

__all__ = ["Records", "Run", "every_run", "find_run", "unreadable_runs"]
