"""Times each kernel beside its torch reference and vLLM 0.26.0's own code, and prints JSON.

bench_kernels.py runs it in the rehearsal's interpreter, with dsv4lab/patches/runtime as `runtime`.
"""

import functools
import json
import sys
from dataclasses import replace

import torch
from runtime.fast import cases, launcher, trial
from runtime.fast.cases import DIM, INDEX_DIM, RATIO, ROUTED, WINDOW, Shape

TOKENS, REQUESTS = 8192, 8
# What 0.26.0 really runs here. Its other paths are stand-ins for AITER or for compiled operators.
REAL = {"sparse_prefill", "sparse_decode", "indexer_prefill", "mhc_pre", "mhc_post", "experts"}
DECODING = {"sparse_decode", "indexer_decode"}


def peaks() -> dict[str, float]:
    """What a large product and a large copy reach, in FLOPs and bytes a millisecond."""
    a, b = torch.randn(2, TOKENS, TOKENS, dtype=torch.bfloat16)
    source, target = torch.randint(256, (2, 1 << 31), dtype=torch.uint8)
    product, copy = (cases.Case(f, x) for f, x in ((torch.mm, (a, b)), (target.copy_, [source])))
    return {
        "flops": 2 * TOKENS**3 / trial.milliseconds(product.reference, product)[0],
        "bytes": 2 * len(source) / trial.milliseconds(copy.reference, copy)[0],
    }


def work(name: str, shape: Shape) -> tuple[int, int]:
    """The FLOPs that a call needs, and its bytes if each is read or written once."""
    seen, tokens, heads, hidden = (
        shape.lengths(name in DECODING),
        shape.tokens,
        shape.heads,
        shape.hidden,
    )
    scored = int((seen // RATIO).sum())
    attended = int(((seen // RATIO).clamp(max=shape.topk) + seen.clamp(max=WINDOW)).sum())
    queries, matrices = 2 * tokens * heads * DIM, 3 * hidden * shape.inner
    used = shape.experts * (1 - (1 - ROUTED / shape.experts) ** tokens)  # on average
    flops = {
        "sparse_prefill": 4 * attended * heads * DIM,
        "sparse_decode": 4 * attended * heads * DIM,
        "indexer_prefill": 2 * scored * heads * INDEX_DIM,
        "output_projection": queries * hidden // 4,
        "compressor_gemm": tokens * hidden**2,
        "experts": 2 * tokens * ROUTED * matrices,
    }
    moved = {
        "sparse_decode": 2 * queries + 584 * attended,
        "mhc_pre": 2 * 5 * tokens * hidden,
        "mhc_post": 2 * 9 * tokens * hidden,
        "mhc_head": 2 * 5 * tokens * hidden,
        "norms": 4 * tokens * (1024 + DIM),
        "insert": 2 * queries + tokens * (2 * DIM + 584),
        "indexer_decode": scored * (INDEX_DIM + 8),
        "topk": 4 * (scored + tokens * shape.topk),
        "router": 4 * tokens * (shape.experts + 2 * ROUTED),
        "experts": int(used * matrices * 17 / 32),
    }
    return flops.get(name, 0), moved.get(name, 0)


def measure(name: str, kernel: dict, shape: Shape, peak: dict[str, float]) -> dict:
    file, target, ours = kernel["replaces"][-1 if name in REAL else 0][:3]
    shape = replace(shape, adapted=name in REAL)
    tiles = [functools.partial(launcher(ours), tile) for tile in kernel["tiles"]]
    case = trial.build(name, shape)
    times = [trial.milliseconds(tile, case)[0] for tile in tiles]
    row = {"kernel": name, "tokens": shape.tokens, "topk": shape.topk, "ms": min(times)}
    if name in REAL:
        theirs = trial.find(file, target)
        row["vllm_ms"] = trial.milliseconds(theirs, case)[0]
    row["error"] = trial.error_of(tiles[times.index(row["ms"])], name, shape)
    case = trial.build(name, replace(shape, adapted=False))
    row["torch_ms"] = trial.milliseconds(case.reference, case)[0]
    shares = {
        k: amount / row["ms"] / peak[k] for k, amount in zip(peak, work(name, shape), strict=True)
    }
    return row | {"bound": max(shares, key=shares.get), "share": max(shares.values())}


def main() -> None:
    from vllm.platforms import current_platform

    # This GPU has no FNUZ. Emulating it would slow vLLM's kernels, and flatter ours.
    type(current_platform).is_fp8_fnuz = classmethod(lambda platform: False)
    with trial.as_in_a_worker():
        peak, rows = peaks(), []
        for name, kernel in json.loads(sys.argv[1]).items():
            shapes = [Shape(REQUESTS if name in DECODING else TOKENS)]
            shapes += [replace(shapes[0], topk=2048)] if name.startswith("sparse") else []
            shapes += [Shape(REQUESTS)] if name == "experts" else []
            rows += [measure(name, kernel, shape, peak) for shape in shapes]
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "peak": peak, "rows": rows}))


if __name__ == "__main__":
    main()
