"""A sweep of several keys: its rounds on simulated servers, and the whole on the fake engine."""

import itertools
import math
import re
from random import Random
from types import SimpleNamespace

import pytest
from fake_server import find_keys
from helpers import lab_on
from test_fast_kernels import gpu  # noqa: F401

from dsv4lab import profile
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput
from dsv4lab.experiments import fast_kernels, tuning
from dsv4lab.experiments.tuning import exhibits, rounds, visits
from dsv4lab.experiments.tuning.preflight import tuned_paths
from dsv4lab.frames import to_rows
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import fitting, preflight
from dsv4lab.verdicts import Check

GRID = list(itertools.product(range(3), repeat=3))
ROUNDS = 4


def simulated(seed, effect=0.10, noise=0.05, drift=0.10):
    """Each value and each pair of values has an effect. The baseline is any point."""
    rng, made = Random(seed), itertools.count()
    keys = [keys for size in (1, 2) for keys in itertools.combinations(range(3), size)]
    effects, truth = {}, {}
    for point in rng.sample(GRID, len(GRID)):
        parts = [(at, tuple(point[key] for key in at)) for at in keys]
        drawn = (effects.setdefault(p, rng.gauss(0, effect / len(p[0]) ** 2)) for p in parts)
        truth[str(point)] = sum(drawn)
    slope = rng.choice((-1, 1)) * drift / 45

    def score(point, turn):
        return truth[point] + rng.gauss(0, noise) + slope * next(made)

    scores = rounds.run(list(truth), ROUNDS, score, seed)
    chosen, own = rounds.ranking(scores)[0], next(iter(truth))
    claimed = chosen != own and bool(rounds.beats(scores, chosen, own))
    return math.exp(truth[chosen] - max(truth.values())), next(made), claimed


@pytest.mark.parametrize("effect", [0.03, 0.10, 0.30])
def test_the_choice_is_within_5_percent_of_the_best_for_half_the_requests(effect):
    shares, made, _ = zip(*(simulated(seed, effect) for seed in range(500)), strict=True)
    assert sum(share >= 0.95 for share in shares) >= 0.9 * 500
    assert max(made) <= len(GRID) * ROUNDS / 2


def test_among_equal_points_a_gain_is_rarely_confirmed():
    assert sum(simulated(seed, effect=0)[2] for seed in range(500)) <= 0.05 * 500


def test_a_clear_loser_is_measured_once_and_a_late_fault_puts_the_leader_out():
    def score(point, turn):
        return {"own": 0, "slow": -1, "good": 0.1, "best": None if turn == 2 else 0.2}[point]

    scores = rounds.run(["own", "slow", "good", "best"], ROUNDS, score, 0)
    assert len(scores["slow"]) == 1 and rounds.ranking(scores) == ["good", "own", "slow"]


def test_only_sound_points_are_ranked_and_the_winner_is_a_profile(lab_for):
    keys = "tuning.keys={index_topk: [8, 13, 512], max-num-seqs: [1, 16, 4096]}"
    flags = "engine.flags={max-num-seqs: 1, max-num-batched-tokens: 2048}"
    small = ("tuning={streams: 1, rounds: 3}", "load.rounds=1", "gates.repeats=1")
    lab = lab_for(keys, flags, *small, "engine.env.FAKE_LOAD_S=0.5", stage="tuning")
    result = tuning.measure(tuning.plan(lab))
    rows = {(r["index_topk"], r["max-num-seqs"]): r for r in to_rows(exhibits.table(result))}
    assert [rows[topk, "16"]["result"] for topk in ("8", "13", "512")] == [
        *["not ranked"] * 2,
        "best",
    ]
    assert (
        "needle at 512: wrong" in rows["8", "16"]["why"] and "kv_budget" in rows["13", "1"]["why"]
    )
    assert {rows[topk, "4096"]["result"] for topk in ("8", "13", "512")} == {"ruled out"}
    assert len(list(lab.run.path.glob("logs/*.log"))) == 4 + 2 * 3  # none for those ruled out
    conclusion = tuning.conclude(lab, result)
    assert conclusion.verdict == "passed" and "confirmed the gain" in conclusion.lines[1]
    assert [text.get_text() for text in exhibits.trade_off(result).axes[0].texts] == ["0", "7"]
    written = fitting.load(lab.run.path / "tuned.yaml")
    assert written.server_settings() == result.winner.lab.profile.server_settings()
    assert written.engine.flags["max-num-seqs"] == 16 and not written.tuning.keys

    asked = len(lab.run.records.of("stream"))
    again = tuning.measure(tuning.plan(lab.at({"tuning.rank_by": "p99_ttft_ms"})))
    assert again.winner.name == result.winner.name and len(lab.run.records.of("stream")) == asked


@pytest.fixture
def larger_is_faster(lab_for, monkeypatch):
    """A lab whose visits start nothing. A test may put other visits into `odd`, by value."""

    def visit(lab, point, turn):
        value = lab.profile.engine.flags["max-num-seqs"]
        return odd.get(value) or visits.Visit({"output_throughput": value})

    odd = {}
    monkeypatch.setattr(visits, "visit", visit)
    monkeypatch.setattr(tuning.load, "caveats", lambda level: [])
    keys = "engine.flags.max-num-seqs=1", "tuning.keys=max-num-seqs=2,16"
    return lab_for(*keys, stage="tuning"), odd


def audits_end(monkeypatch, check_of):
    def examine(lab):
        return SimpleNamespace(findings=[], check=check_of(lab.labels["point"]))

    monkeypatch.setattr(visits.audit, "examine", examine)
    monkeypatch.setattr(visits.audit, "conclude", lambda done: Conclusion([], checks=[done.check]))


def test_after_a_wrong_leader_the_points_that_it_pushed_out_come_back(
    larger_is_faster, monkeypatch
):
    audits_end(monkeypatch, lambda name: Check.fact("long", "16" not in name))
    result = tuning.measure(tuning.plan(larger_is_faster[0]), audit=True)
    assert (result.winner.name, len(result.winner.levels)) == ("max-num-seqs 2", ROUNDS)


def test_a_winner_whose_audit_was_not_judged_is_not_offered(larger_is_faster, monkeypatch):
    lab, _ = larger_is_faster
    audits_end(monkeypatch, lambda name: Check.not_made("streams", "The load did not hold."))
    conclusion = tuning.conclude(lab, tuning.measure(tuning.plan(lab), audit=True))
    assert conclusion.verdict == "not judged" and "load did not hold" in conclusion.gaps()[0]
    assert "winner" not in conclusion.facts and not (lab.run.path / "tuned.yaml").exists()


@pytest.mark.parametrize(
    ("value", "judged", "verdict"),
    [(16, True, "passed"), (16, False, "not judged"), (1, True, "failed")],
)
def test_what_a_point_that_is_out_means_for_the_stage(larger_is_faster, value, judged, verdict):
    lab, odd = larger_is_faster
    odd[value] = visits.Visit(fault="it is out", judged=judged)
    conclusion = tuning.conclude(lab, tuning.measure(tuning.plan(lab)))
    assert conclusion.verdict == verdict
    assert conclusion.facts["winner"] != {"engine.flags.max-num-seqs": value}


@pytest.mark.parametrize(
    ("said", "fault", "judged"),
    [
        ({"content": " the" * 200, "finish": "length"}, "a loop", True),
        ({"status": 500}, "got no answer", True),
        ({"status": 429}, "refused", False),
    ],
)
def test_a_level_that_is_not_sound_is_never_ranked(serve, said, fault, judged):
    server = serve(answer=lambda text: dict(said) if re.match(r"\d+\.", text) else find_keys(text))
    lab = lab_on(server, "tuning.streams=2", stage="tuning")
    found = visits._under_load(lab, 0, lab.endpoint.start)
    assert fault in found["fault"] and found["judged"] == judged and "level" not in found


def test_points_that_lose_the_fast_kernels_are_labelled_and_get_a_control(gpu):  # noqa: F811
    trial = fast_kernels.choose(fitting.load(gpu))
    keys = {"tuning.keys": {"engine.env.VLLM_ROCM_USE_AITER": ["1"]}}
    loaded = profile.change(fitting.load(gpu), keys | {"patches.kernels": trial.name})
    points = tuning.plan(Lab(Run.create(loaded), loaded, "tuning"))
    found = [(*point.settings.values(), point.columns["fast_kernels"]) for point in points]
    assert found == [(None, "on"), (None, "off"), ("1", "off")]


def test_the_round_that_chose_a_point_does_not_make_it_the_winner():
    assert rounds.ranking({"own": [0, 0, 0], "lucky": [0.2, -0.03, -0.03]})[0] == "own"


def test_a_visit_that_got_no_answer_is_made_again(lab_for, tmp_path):
    lab = lab_for("tuning.streams=1", stage="tuning")
    (tmp_path / "trigger").write_text("die")
    assert "was lost" in visits.visit(lab, "own", 0).fault
    assert visits.visit(lab, "own", 0).level["completed"] == 2


def test_with_no_sound_point_it_fails_and_writes_no_profile(lab_for):
    lab = lab_for("tuning.keys.max-num-seqs=4", "model.overrides.index_topk=8", stage="tuning")
    assert tuning.conclude(lab, tuning.measure(tuning.plan(lab))).verdict == "failed"
    assert not (lab.run.path / "tuned.yaml").exists()


def test_a_dotted_key_changes_one_part_of_its_flag_and_beats_a_release():
    loaded = profile.load("mi300x", "tuning.keys.speculative-config.num_speculative_tokens=5,7")
    ((path, values),) = tuned_paths(loaded).items()
    config = profile.change(loaded, {path: values[0]}).engine.flags["speculative-config"]
    assert (config["method"], config["num_speculative_tokens"]) == ("dspark", 5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tuning.rank_by=p99_tftt_ms", "Did you mean 'p99_ttft_ms'"),
        ("tuning.rank_by=request_goodput", "needs targets"),
        ("tuning.keys={a: []}", "at least 1"),
        (f"tuning.keys={{a: {[*range(20)]}, b: {[*range(20)]}}}", "400 points"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(BadInput, match=message):
        profile.load("cpu", [setting])


def test_a_bad_value_is_found_before_anything_starts():
    (problem,) = preflight.settings_problems(profile.load("cpu", "tuning.keys.max-num-seqs=4,lots"))
    assert "'lots' is not a count" in problem.message
