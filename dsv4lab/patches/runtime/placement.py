"""Puts a request's KV blocks where its cache salt asks, and logs where they lie.

A salt that ends in `-from-0.25` gets the lowest free blocks past a quarter of the pool. Any other
request is left to vLLM's own allocator.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
from collections.abc import Callable
from typing import Any

ASKED = re.compile(r"-from-(0\.\d+)$")


def placing(allocate_slots: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(allocate_slots)
    def placed(manager: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        asked = ASKED.search(request.cache_salt or "")
        if not asked:
            return allocate_slots(manager, request, *arguments, **options)
        pool = manager.block_pool
        first = math.ceil(float(asked[1]) * len(pool.blocks))
        pool.free_block_queue.popleft_n = functools.partial(_take, pool, first)
        try:
            allocated = allocate_slots(manager, request, *arguments, **options)
        finally:
            del pool.free_block_queue.popleft_n
        _log(manager, request)
        return allocated

    return placed


def _take(pool: Any, first: int, count: int) -> list[Any]:
    """Free blocks from the id `first` on. If those run out, the highest below it."""
    in_order = itertools.chain(pool.blocks[first:], reversed(pool.blocks[:first]))
    free = (block for block in in_order if block.ref_cnt == 0 and not block.is_null)
    taken = list(itertools.islice(free, count))
    for block in taken:
        pool.free_block_queue.remove(block)
    return taken


def _log(manager: Any, request: Any) -> None:
    """The ids are those of the request's block tables. Block 0 stands for none."""
    ids = [id for table in manager.get_block_ids(request.request_id) for id in table if id]
    if ids:
        where = f"blocks {min(ids)} to {max(ids)} of {len(manager.block_pool.blocks)}"
        os.write(2, f"dsv4lab placed {request.cache_salt} in {where}\n".encode())
