"""Where vLLM's own allocator puts a request's blocks, when the canary asks for a place."""

from unittest.mock import patch

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request

BLOCK, POOL = 16, 100


def manager():
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
    config = KVCacheConfig(POOL, [], [KVCacheGroupSpec(["layer"], spec)])
    return KVCacheManager(
        config, 4096, scheduler_block_size=BLOCK, hash_block_size=BLOCK, enable_caching=False
    )


def allocated(pool, salt, blocks):
    """The request, the ids of its blocks, and what the allocator logged."""
    tokens = [1] * blocks * BLOCK
    request = Request(salt, tokens, SamplingParams(max_tokens=1), None, cache_salt=salt)
    with patch("os.write") as write:
        pool.allocate_slots(request, len(tokens))
    log = b"".join(call.args[1] for call in write.call_args_list)
    return request, pool.get_block_ids(salt)[0], log.decode()


def scenario_a_request_lies_where_it_asked():
    pool = manager()
    _, ids, log = allocated(pool, "a-from-0.5", 3)
    assert ids == [50, 51, 52], ids
    assert log == "dsv4lab placed a-from-0.5 in blocks 50 to 52 of 100\n"
    assert allocated(pool, "b-from-0.5", 2)[1] == [53, 54]


def scenario_the_log_shows_a_request_that_did_not_fit():
    _, ids, log = allocated(manager(), "a-from-0.98", 4)
    assert ids == [98, 99, 97, 96] and "blocks 96 to 99" in log, ids


def scenario_other_requests_are_left_to_vllm():
    pool = manager()
    placed, _, _ = allocated(pool, "a-from-0.5", 3)
    pool.free(placed)
    assert pool.block_pool.get_num_free_blocks() == POOL - 1
    _, ids, log = allocated(pool, "mine", POOL - 1)
    assert sorted(ids) == list(range(1, POOL)) and log == ""
