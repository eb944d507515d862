"""Each kernel against its reference in Triton's interpreter, and the trial's own judgement."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import kernel_rig
import torch
import triton
import triton.language as tl
from emulation import interpreter
from kernel_rig import KERNELS, ours, small
from runtime import fast, mhc, mla_cache
from runtime.fast import fp8, trial

interpreter.install()
ROUNDING = 0.006  # of bfloat16


def every_tile(name):
    """Each tile on the rough case, with the two kinds of FP8 in turn, and one on the plain case."""
    tiles = KERNELS[name]["tiles"]
    rough = zip(tiles, itertools.cycle([small(rough=True, fnuz=True), small(rough=True)]))
    for tile, shape in [(tiles[0], small()), *rough]:
        assert trial.error_of(ours(name, tile), name, shape) < ROUNDING, (tile, shape)


kernel_rig.for_each_kernel(globals(), every_tile)


def scenario_rows_longer_than_a_tile():
    shape = replace(small(rough=True), context=5000, topk=300)
    for name in ("sparse_prefill", "topk", "indexer_decode"):
        assert trial.error_of(ours(name, KERNELS[name]["tiles"][0]), name, shape) < ROUNDING, name
    crowded = replace(small(rough=True), tokens=50)
    assert (
        trial.error_of(ours("experts", KERNELS["experts"]["tiles"][0]), "experts", crowded)
        < ROUNDING
    )


def scenario_one_rank_of_several():
    shape = replace(small(rough=True), heads=32, inner=1024, ranks=4)
    assert trial.build("sparse_prefill", shape).kwargs["q"].shape[1] == 8
    for name in ("sparse_prefill", "sparse_decode", "insert", "output_projection", "experts"):
        assert trial.error_of(ours(name, KERNELS[name]["tiles"][0]), name, shape) < ROUNDING, name


def scenario_a_layer_with_a_window_alone():
    shape, tile = replace(small(rough=True), topk=0), KERNELS["sparse_decode"]["tiles"][0]
    assert trial.error_of(ours("sparse_decode", tile), "sparse_decode", shape) < ROUNDING


def scenario_an_index_beyond_the_cache_is_passed_over():
    for name in ("sparse_prefill", "sparse_decode"):
        beyond, absent = trial.build(name, small()), trial.build(name, small())
        beyond.kwargs["indices"][0, 0, 0], absent.kwargs["indices"][0, 0, 0] = 2**30, -1
        beyond.call(ours(name, KERNELS[name]["tiles"][0]))
        assert (
            trial.distance(beyond.read(None), absent.read(absent.call(absent.reference))) < ROUNDING
        )


def scenario_a_cached_nan_counts_as_zero():
    spoilt, zeroed = trial.build("sparse_decode", small()), trial.build("sparse_decode", small())
    for case, byte in (spoilt, 0xFF), (zeroed, 0):
        bodies, _ = mla_cache.regions(case.kwargs["k_cache"], 64)
        bodies[:, ::2, 440:456] = byte  # both plain and rotated values
    spoilt.call(ours("sparse_decode", KERNELS["sparse_decode"]["tiles"][0]))
    assert trial.distance(spoilt.read(None), zeroed.read(zeroed.call(zeroed.reference))) < ROUNDING


def scenario_the_rough_case_is_rough():
    named = trial.build("sparse_decode", small(rough=True)).kwargs
    lengths, slots, cache = named["topk_length"], named["indices"][:, 0], named["k_cache"]
    assert 0 in lengths and len(lengths.unique()) > 2 and named["attn_sink"].isinf().any()
    assert (slots[torch.arange(slots.shape[1]) < lengths[:, None]] < 0).any()
    assert int(slots.max()) // cache.shape[1] * cache.stride(0) >= 2**31


def scenario_the_earliest_of_equal_scores_is_taken():
    out, ends = torch.empty(2, 4, dtype=torch.int32), torch.tensor([8, 3])
    logits = torch.tensor([[9, 1, 1, -torch.inf, 2, 1, 1, 1]] * 2)
    ours("topk", {"BLOCK": 4})(logits, torch.tensor([1, 1]), ends, out, 3)
    assert out.tolist() == [[0, 1, 3, -1], [0, 1, -1, -1]]


def scenario_a_token_of_nan_is_routed_to_distinct_experts():
    logits = torch.full((1, 8), torch.nan)
    _, ids = ours("router", {})(logits, logits, "sqrtsoftplus", torch.zeros(8), 6, True)
    assert ids.tolist() == [[0, 1, 2, 3, 4, 5]]


@triton.jit
def _there_and_back(x, codes, back, FNUZ: tl.constexpr):
    at = tl.arange(0, 65536)
    tl.store(codes + at, fp8.write(tl.load(x + at), FNUZ))
    tl.store(back + at, fp8.read(tl.load(codes + at), FNUZ))


def scenario_fp8_is_exact_for_every_bfloat16():
    every = torch.arange(-32768, 32768).short().view(torch.bfloat16).float().nan_to_num()
    for kind, most in (torch.float8_e4m3fn, 448), (torch.float8_e4m3fnuz, 224):
        x, codes, back = every.clamp(-most, most), torch.empty(65536).byte(), torch.empty(65536)
        _there_and_back[(1,)](x, codes, back, kind == torch.float8_e4m3fnuz)
        assert torch.equal(codes, x.to(kind).view(torch.uint8))
        assert torch.equal(back, x.to(kind).float())


def _status(kernel, current=mhc.post, ours_ms=(1, 1), tiles=({"n": 1},)):
    def milliseconds(function, case):
        return (2, 1) if function is current else ours_ms

    with mock.patch.object(trial, "milliseconds", milliseconds):
        return trial.judge("mhc_post", kernel, current, list(tiles), small())["status"]


def scenario_only_a_right_and_faster_kernel_is_on():
    def right(tile, *args):
        assert tile["n"] == 1, "this tile does not fit"
        return mhc.post(*args)

    def transposed(tile, *args):
        return mhc.post(*args[:-1], args[-1].mT)

    def one_row_unwritten(tile, *args):
        out = torch.empty_like(args[1])
        out[:-1] = mhc.post(*args)[:-1]
        return out

    def wrong_when_rough(tile, *args):
        return mhc.post(*args) * (1 if len(args[0]) == small().tokens else 1.05)

    assert _status(right) == _status(right, tiles=[{"n": 2}, {"n": 1}]) == "on"
    assert _status(right, ours_ms=(1.95, 1)) == _status(right, ours_ms=(1, 3)) == "slower"
    assert {_status(k) for k in (transposed, one_row_unwritten, wrong_when_rough)} == {"wrong"}
    assert _status(right, functools.partial(transposed, None)) == "unlike"


def scenario_a_call_goes_by_the_nearest_size():
    def kernel(tile, x, declines=False):
        return NotImplemented if declines else tile["n"]

    with mock.patch.object(fast, "launcher", lambda name: kernel):
        chosen = fast.instead(lambda *_, **__: 0, "", {8: {"n": 1}, 256: None, 8192: {"n": 2}})
    served = {tokens: chosen(x=torch.empty(tokens)) for tokens in (0, 1, 45, 46, 1448, 1449, 10**6)}
    assert list(served.values()) == [0, 1, 1, 0, 0, 2, 2]
    assert chosen(torch.empty(8), declines=True) == 0 == chosen(torch.empty(8), False, "one more")
