"""How often `compare` is right, on simulated runs of one load level of 8 streams and 16 requests.

    .venv/bin/python scripts/bench_compare.py --trials 1000

Every time is log-normal. `drift` is the standard deviation of the shift between two starts of the
server, and `noise` that of a request. Requests are correlated: a level shares a quarter of the
noise again, and so does each round of 8. A request's TTFT also grows with its place in the round.
"""

import argparse
import itertools
import math
from collections import Counter, defaultdict
from random import Random

from dsv4lab.base.files import Json
from dsv4lab.experiments import Duration
from dsv4lab.experiments.load import samples
from dsv4lab.experiments.stats import TOO_FEW, WORSE
from dsv4lab.report.compare import timings
from dsv4lab.verdicts import FAILED, NOT_JUDGED, PASSED, Verdict

STREAMS, ROUNDS, TOKENS = 8, 2, 256
TTFT_S, TPOT_S = 0.1, 0.02


def level(rng: Random, start: str, factor: float, noise: float) -> list[Json]:
    """The records of one level, on a server that takes `factor` times as long."""
    head = {"start": start, "batch": str(rng.random())}
    shared = [rng.gauss(0, noise / 4) for _ in range(2)]  # by prefill and by decoding
    clocks, requests = [0.001 * stream for stream in range(STREAMS)], []
    for _ in range(ROUNDS):
        of_round = [each + rng.gauss(0, noise / 4) for each in shared]
        clocks.sort()
        for stream in range(STREAMS):
            prefill, decode = (factor * rng.lognormvariate(each, noise) for each in of_round)
            ttft_s = TTFT_S * prefill * (1 + stream / 2)
            last_s = ttft_s + TPOT_S * decode * (TOKENS - 1)
            times = {"sent_s": clocks[stream], "ttft_s": ttft_s, "last_token_s": last_s}
            requests.append({"kind": "stream", "outcome": "pass", "completion_tokens": TOKENS})
            requests[-1] |= head | times
            clocks[stream] += last_s
    shape = {"kind": "load", "max_concurrency": STREAMS, "prompt_words": 400}
    shape |= {"output_tokens": TOKENS, "output_throughput": len(requests) * TOKENS / max(clocks)}
    return [*requests, head | shape]


def side(
    rng: Random, factor: float, drift: float, noise: float, starts: int
) -> dict[str, list[Duration]]:
    found = defaultdict(list)
    for start in range(starts):
        drifted = factor * rng.lognormvariate(0, drift / math.sqrt(2))
        for timing in samples.durations(level(rng, str(start), drifted, noise)):
            found[timing.what].append(timing)
    return found


def verdicts(
    factor: float, drift: float, noise: float, starts: int, trials: int
) -> dict[Verdict, float]:
    """The share of each verdict on a whole comparison, when the second side is `factor` slower."""
    rng = Random(f"{factor} {drift} {noise} {starts}")
    counts: Counter[Verdict] = Counter()
    for _ in range(trials):
        sides = [side(rng, each, drift, noise, starts) for each in (1, factor)]
        found = {row["verdict"] for row in timings.rows(*sides)}
        counts[FAILED if WORSE in found else NOT_JUDGED if TOO_FEW in found else PASSED] += 1
    return {verdict: counts[verdict] / trials for verdict in (FAILED, NOT_JUDGED, PASSED)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--starts", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--drifts", type=float, nargs="+", default=[0, 0.01, 0.03, 0.05, 0.07])
    parser.add_argument("--noises", type=float, nargs="+", default=[0.01, 0.03, 0.1])
    args = parser.parse_args()
    print("| Runs a side | Drift | Noise | Alike: false alarm | Alike: passed |", end="")
    print(" 10% slower: found | 10% slower: not judged | 10% slower: passed |")
    print("|---" * 8 + "|")
    for starts, drift, noise in itertools.product(args.starts, args.drifts, args.noises):
        alike, slower = (verdicts(each, drift, noise, starts, args.trials) for each in (1, 1.1))
        shares = [alike[FAILED], alike[PASSED], *slower.values()]
        cells = [str(starts), f"{drift:.0%}", f"{noise:.0%}", *(f"{s:.1%}" for s in shares)]
        print(f"| {' | '.join(cells)} |", flush=True)
