"""A load of offloaded KV into a block that queued computation has yet to read."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch
from lifting import DEVICE, lift

FILES = {"0.20.1": "v1/kv_offload/worker/cpu_gpu.py", "0.26.0": "v1/kv_offload/cpu/gpu_worker.py"}


class SlowCompute:
    """Streams in which computation runs as late as it may, and a transfer at once."""

    def __init__(self):
        self.queued = []

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda other: other.synchronize())

    def current_stream(self):
        return self

    def stream(self, _):
        return contextlib.nullcontext()

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


def race(version):
    real = DEVICE == "cuda"
    streams = torch.cuda if real else SlowCompute()
    host = torch.full((1, 4096), 2, dtype=torch.int8, pin_memory=real)
    block, seen = torch.ones((2, 1, 4096), dtype=torch.int8, device=DEVICE)

    def copy(source, target, sizes, **_):
        assert (source.item(), target.item()) == (host.data_ptr(), block.data_ptr())
        block.copy_(host, non_blocking=True)

    module = lift(
        *(version, FILES[version], "compute_sub_block_ptrs", "transfer_async"),
        **dict.fromkeys(("BlockIDsLoadStoreSpec", "GPULoadStoreSpec", "Transfer"), SimpleNamespace),
        torch=torch if real else Mock(cuda=streams, from_numpy=torch.from_numpy),
        np=np,
        cdiv=lambda a, b: -(-a // b),
        current_platform=streams,
        ops=SimpleNamespace(swap_blocks_batch=copy),
    )
    handler = SimpleNamespace(
        gpu_to_cpu=False,
        src_tensors=[host],
        dst_tensors=[block],
        kv_cache_groups_data_refs=[[SimpleNamespace(tensor_idx=0, page_size_bytes=4096)]],
        src_block_size_factor=1,
        dst_block_size_factor=1,
        src_blocks_per_chunk=1,
        dst_blocks_per_chunk=1,
        _swap_blocks_batch=copy,
        _buffer_pool=[tuple(torch.zeros(3, 1, dtype=torch.int64))],
        _stream_pool=[streams.Stream()],
        _event_pool=[],
        _transfers=[],
        _transfer_events={},
    )
    spec = SimpleNamespace(block_ids=np.array([0]), group_sizes=[1], block_indices=[0])
    streams.synchronize()
    if real:
        torch.cuda._sleep(500_000_000)
        seen.copy_(block)
    else:
        streams.queued.append(lambda: seen.copy_(block))
    module.transfer_async(handler, 0, *([(spec, spec)] if version == "0.20.1" else [spec, spec]))
    streams.synchronize()
    assert (block == 2).all()
    assert (seen == 1).all(), "the load overtook the computation"


def scenario_load_waits_in_0_20_1():
    race("0.20.1")


def scenario_load_waits_in_0_26_0():
    race("0.26.0")
