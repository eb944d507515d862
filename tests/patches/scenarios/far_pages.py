"""vLLM's decode scores on a cache with the real stride, for each tree that TREES names."""

import functools
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import torch
from lifting import lift
from torch.testing import assert_close

TREES = json.loads(os.environ["TREES"])
STRIDE, ENTRIES, DIM, FP8 = 1_002_240, 64, 128, torch.float8_e4m3fnuz
WIDTH = 2 * ENTRIES
FIRST_BEYOND_2_GIB, FIRST_BEYOND_4_GIB = 2143, 4286
NEAR = [[7, FIRST_BEYOND_2_GIB - 1], [0, 300]]
FAR = [[7, FIRST_BEYOND_2_GIB], [FIRST_BEYOND_4_GIB - 1, 3000]]
FARTHER = [[FIRST_BEYOND_4_GIB, 5], [1, FIRST_BEYOND_4_GIB + 7]]


def imported(folder, name):
    """A module of one tree's package, apart from the same module of the other trees."""
    package = ModuleType(f"package_{abs(hash(folder))}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    return importlib.import_module(f"{package.__name__}.{name}") if folder.exists() else None


def aiter_of(tree):
    folder = Path(TREES[tree], "aiter")
    return imported(
        (folder if folder.exists() else Path(os.environ["AITER"])) / "ops/triton", "pa_mqa_logits"
    )


def scorer(tree):
    ours = Path(TREES[tree], "vllm/_dsv4lab")
    taken_over = (ours / "wide_indexer.py").exists()
    workspace = SimpleNamespace(get_simultaneous=lambda out: [torch.empty(out[0])])
    return lift(
        *(tree, "v1/attention/ops/rocm_aiter_mla_sparse.py", "rocm_fp8_paged_mqa_logits"),
        rocm_aiter_ops=Mock(),
        paged_mqa_logits_module=lambda: aiter_of(tree),
        current_workspace_manager=lambda: workspace,
        wide_indexer=imported(ours, "wide_indexer") if taken_over else None,
        _ON_GFX942=True,
    ).rocm_fp8_paged_mqa_logits


def cache_with(tables):
    """The cache, and each request's keys. Only the pages that are written take memory."""
    pool = torch.empty(FIRST_BEYOND_4_GIB + 8, STRIDE, dtype=torch.uint8)
    pages = pool[:, 4096 : 4096 + ENTRIES * (DIM + 4)]  # other layers lie before and after
    keys = []
    for page in tables.flatten().tolist():
        values, scales = torch.randn(ENTRIES, DIM).to(FP8), torch.rand(ENTRIES) + 0.5
        tiles = values.view(torch.uint8).view(4, 16, 8, 16).transpose(1, 2)
        pages[page] = torch.cat([tiles.flatten(), scales.view(torch.uint8)])
        keys.append(values.float() * scales[:, None])
    return pages.unflatten(1, (ENTRIES, 1, DIM + 4)), torch.stack(keys).view(len(tables), -1, DIM)


def scores_are_right(tree, tables, lengths=((128,), (100,)), ends=None, heads=32):
    """`ends` has the entries that each query should see, where `lengths` has one a request."""
    torch.manual_seed(0)
    tables, lengths = (torch.tensor(given, dtype=torch.int32) for given in (tables, lengths))
    ends = torch.tensor(ends) if ends else lengths
    cache, keys = cache_with(tables)
    q, weights = torch.randn(*ends.shape, heads, DIM).to(FP8), torch.rand(ends.numel(), heads)
    found = scorer(tree)(q, cache, weights, lengths, tables, None, WIDTH)
    for row, end in enumerate(ends.flatten().tolist()):
        request, query = divmod(row, ends.shape[1])
        expected = weights[row] @ (q[request, query].float() @ keys[request, :end].T).relu()
        zeros = int((found[row, :end] == 0).sum())
        said = f"row {row} is wrong, with {zeros} zeros"
        assert_close(found[row, :end], expected, rtol=1e-3, atol=1e-2, msg=said)
        assert (found[row, end:] < -1e30).all(), f"row {row} is scored beyond its end"


CASES = {
    "near": {"tables": NEAR},
    "beyond_2_gib": {"tables": FAR},
    "beyond_4_gib": {"tables": FARTHER},
    "a_length_a_request": {"tables": NEAR, "lengths": [70, 128], "ends": [[69, 70], [127, 128]]},
    "a_length_a_query": {"tables": NEAR, "lengths": [[70, 70], [127, 128]]},
    "four_heads": {"tables": NEAR, "heads": 4},
    "sixteen_heads": {"tables": NEAR, "heads": 16},
    "many_heads": {"tables": NEAR, "heads": 48},
}
for tree in TREES:
    for name, case in CASES.items():
        globals()[f"scenario_{tree}_{name}"] = functools.partial(scores_are_right, tree, **case)
