"""The time limits on the tuning of one kind of GEMM.

The tuner builds its kernels during the first shape, which can take longer than the whole budget.
So that shape has a limit of its own, and the budget counts from its end.
"""

import time

SHAPE_TIMEOUT_S = 1800.0  # AITER's own limit from 0.1.20. A kernel that faults never reports back


class Clock:
    """The budget, and the limit on the shape that is being tuned."""

    def __init__(self, budget_s: float, build_timeout_s: float) -> None:
        self.budget_s = budget_s
        self.build_timeout_s = build_timeout_s
        self._shape_began = time.monotonic()
        self._budget_began: float | None = None

    def next_shape(self) -> None:
        """Note that a shape has ended, with a row or without."""
        self._shape_began = time.monotonic()
        if self._budget_began is None:
            self._budget_began = self._shape_began

    @property
    def at_first_shape(self) -> bool:
        return self._budget_began is None

    @property
    def spent_s(self) -> float:
        if self._budget_began is None:
            return 0.0
        return time.monotonic() - self._budget_began

    @property
    def out_of_time(self) -> bool:
        return not self.at_first_shape and self.spent_s >= self.budget_s

    @property
    def shape_timed_out(self) -> bool:
        limit_s = self.build_timeout_s if self.at_first_shape else SHAPE_TIMEOUT_S
        return time.monotonic() - self._shape_began > limit_s

    @property
    def watchdog_s(self) -> int:
        """A limit for AITER's own watchdog that is later than ours.

        That watchdog counts the build too, and reports a shape that it stops as having no kernel.
        """
        return round(self.build_timeout_s + SHAPE_TIMEOUT_S) + 1
