"""Compares each operator of a running DeepSeek-V4 with a float32 reference. It runs in the engine.

A request whose id holds `dsv4lab-observe-7-` is observed, and the log then gets lines such as

    dsv4lab observed {"round":"7","readings":[{"operator":"attention","layer":2,"distance":0.41,

Each reference starts from what the engine gave that operator, so an error is not passed on. It
takes its weights from the checkpoint on disk, so a fault of the loader shows too.

    hooks.py       where in vLLM's model each operator is seen
    step.py        one forward pass, the limits, and what is logged
    checkpoint.py  the weights in float32
    caches.py      reading the paged caches, and noticing an entry that has changed

streams.py, attention.py, compressor.py, indexer.py and experts.py are the references. They use a
private copy of the fallbacks in runtime/, so an edit to the engine's copy cannot hide itself.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

MARK = re.compile(r"dsv4lab-observe-(\w+)-")


def observing(execute_model: Callable[..., Any]) -> Callable[..., Any]:
    """A worker's `execute_model`. Until a marked request comes, the model is not touched."""
    observers: list[Any] = []

    @functools.wraps(execute_model)
    def observed(worker: Any, scheduled: Any, *arguments: Any, **options: Any) -> Any:
        marks = [MARK.search(id) for id in scheduled.num_scheduled_tokens]
        rounds = {mark[1] if mark else None for mark in marks}
        round = min(filter(None, rounds), default=None)
        if round and not observers:
            from .hooks import Observer

            observers.append(Observer(worker))
        for observer in observers:
            if len(rounds) > 1:  # its writes to the caches are not known
                observer.problem = "a step that another client's request shared"
            observer.expect(round)
        return execute_model(worker, scheduled, *arguments, **options)

    return observed
