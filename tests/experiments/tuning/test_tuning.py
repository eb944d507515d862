"""A sweep of several keys: its verdicts on visits that start nothing, and the whole on the fake."""

from types import SimpleNamespace

import pytest

from dsv4lab import profile
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput
from dsv4lab.experiments import tuning
from dsv4lab.experiments.points import under_load
from dsv4lab.experiments.points.under_load import Measured
from dsv4lab.experiments.tuning import concluding, exhibits
from dsv4lab.experiments.tuning.preflight import tuned_paths
from dsv4lab.frames import to_rows
from dsv4lab.server import fitting, identity, preflight
from dsv4lab.verdicts import Check

pytestmark = pytest.mark.needs("audit")


def test_only_sound_points_are_ranked_and_the_winner_is_a_profile(lab_for):
    keys = "tuning.keys={index_topk: [8, 13, 512], max-num-seqs: [1, 16, 4096]}"
    flags = "engine.flags={max-num-seqs: 1, max-num-batched-tokens: 2048}"
    small = ("tuning={streams: 1, rounds: 3}", "load.rounds=1", "gates.repeats=1")
    lab = lab_for(keys, flags, *small, "engine.env.FAKE_LOAD_S=0.5", stage="tuning")
    contest = tuning.measure(tuning.plan(lab))
    rows = {(r["index_topk"], r["max-num-seqs"]): r for r in to_rows(exhibits.table(contest))}
    assert [rows[topk, "16"]["result"] for topk in ("8", "13", "512")] == [
        *["not ranked"] * 2,
        "best",
    ]
    assert (
        "needle at 512: wrong" in rows["8", "16"]["why"] and "kv_budget" in rows["13", "1"]["why"]
    )
    assert {rows[topk, "4096"]["result"] for topk in ("8", "13", "512")} == {"ruled out"}
    assert len(list(lab.run.path.glob("logs/*.log"))) == 4 + 2 * 3  # none for those ruled out
    conclusion = tuning.conclude(lab, contest)
    assert conclusion.verdict == "passed" and "confirmed the gain" in conclusion.lines[1]
    assert [text.get_text() for text in exhibits.trade_off(contest).axes[0].texts] == ["0", "7"]
    written = fitting.load(lab.run.path / "tuned.yaml")
    assert identity.server_settings(written) == identity.server_settings(
        contest.winner.point.lab.profile
    )
    assert written.engine.flags["max-num-seqs"] == 16 and not written.tuning.keys

    asked = len(lab.run.records.of("stream"))
    again = tuning.measure(tuning.plan(lab.at({"tuning.rank_by": "p99_ttft_ms"})))
    assert again.winner.name == contest.winner.name and len(lab.run.records.of("stream")) == asked


@pytest.fixture
def larger_is_faster(lab_for, monkeypatch):
    """A lab whose visits start nothing. A test may put other visits into `odd`, by value."""

    def measure(tour, point, demands, turn):
        value = point.lab.profile.engine.flags["max-num-seqs"]
        return odd.get(value) or Measured({"output_throughput": value, "p99_ttft_ms": value})

    odd = {}
    monkeypatch.setattr(under_load, "measure", measure)
    monkeypatch.setattr(concluding, "caveats", lambda level: [])
    keys = "engine.flags.max-num-seqs=1", "tuning.keys=max-num-seqs=2,16"
    return lab_for(*keys, stage="tuning"), odd


def audits_end(monkeypatch, check_of):
    from dsv4lab.experiments import audit

    def examine(lab):
        return SimpleNamespace(findings=[], check=check_of(lab.labels["point"]))

    monkeypatch.setattr(audit, "examine", examine)
    monkeypatch.setattr(audit, "conclude", lambda done: Conclusion([], checks=[done.check]))


def test_after_a_wrong_leader_the_points_that_it_pushed_out_come_back(
    larger_is_faster, monkeypatch
):
    audits_end(monkeypatch, lambda name: Check.fact("long", "16" not in name))
    contest = tuning.measure(tuning.plan(larger_is_faster[0]), audit=True)
    assert (contest.winner.name, len(contest.winner.levels)) == ("max-num-seqs 2", 4)


def test_the_lowest_latency_wins(larger_is_faster):
    lab, _ = larger_is_faster
    contest = tuning.measure(tuning.plan(lab.at({"tuning.rank_by": "p99_ttft_ms"})))
    assert contest.winner.name == "max-num-seqs 1"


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
    odd[value] = Measured(fault="it is out", judged=judged)
    conclusion = tuning.conclude(lab, tuning.measure(tuning.plan(lab)))
    assert conclusion.verdict == verdict
    assert conclusion.facts["winner"] != {"engine.flags.max-num-seqs": value}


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
