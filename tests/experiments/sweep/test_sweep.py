"""Sweeps, with real restarts of the fake engine."""

import pytest
from helpers import write_model

from dsv4lab.base import progress
from dsv4lab.errors import BadInput
from dsv4lab.experiments import sweep
from dsv4lab.experiments.sweep import analysis, design, exhibits

GRID = ("topk_sweep.lengths=512,2K", "topk_sweep.depths=0,0.5")


def swept(lab):
    return sweep.measure(lab)[0]


def test_a_value_that_fails_to_start_is_not_judged_and_the_sweep_goes_on(
    lab_for, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "QUIET_S", 0.05)
    lab = lab_for(*GRID, "topk_sweep.values=64 13")
    assert design.summary(design.arms(lab))[0].endswith("3 restarts and 12 requests.")
    series = swept(lab)
    assert series.values == ["13", "64", "512"]
    assert series.frontier() == {512: "64", 2048: "512"}
    assert series.failures["13"]["diagnosis"]["kind"] == "kv_budget"
    conclusion = sweep.conclude([series])
    assert conclusion.verdict == "not judged" and "index_topk 13" in conclusion.gaps()[0]
    assert " left" in capsys.readouterr().out
    drawn = [text.get_text() for text in exhibits.correctness_matrix([series]).axes[0].texts]
    assert drawn[:2] == ["no server"] * 2 and drawn[3].startswith("✗ 0/2")


def test_a_second_sweep_reuses_every_result_and_starts_nothing(lab_for):
    lab = lab_for(*GRID, "topk_sweep.values=64", "topk_sweep.timing_lengths=512")
    first = swept(lab)
    lab.release()
    stored = len(lab.run.records.of())
    assert swept(lab) == first
    assert len(lab.run.records.of()) == stored


def test_the_search_skips_restarts_that_cannot_tell_it_anything(lab_for):
    lab = lab_for(*GRID, "topk_sweep.values=16 64 256 1K 2K", "topk_sweep.search=frontier")
    series = swept(lab)
    assert series.frontier() == {512: "64", 2048: "256"}
    assert {trial["value"] for trial in series.trials} == {"16", "64", "256", "512"}
    assert len(series.cell("16", 2048).trials) == 1


@pytest.mark.slow
def test_a_flag_is_swept_like_a_config_key_and_its_winner_confirmed(lab_for):
    flag = ("topk_sweep.key=max_num_seqs", "topk_sweep.values=1,50", "engine.env.FAKE_DELAY_S=0.3")
    timed = ("topk_sweep.timing_lengths=512", "topk_sweep.timing_repeats=3")
    lab = lab_for(*flag, *timed, "topk_sweep.lengths=512", "topk_sweep.depths=0")
    series = swept(lab)
    (row,) = analysis.recommend(series)
    assert (row["max-num-seqs"], row["why"]) == ("50", "the fastest that passes; faster, confirmed")
    starts = {record["start"] for record in series.timings}
    assert len(starts) == 3 + 6
    assert {record["start"] for record in lab.run.records.of("warmup")} == starts
    assert {record["cached_tokens"] for record in series.timings} == {0}


def test_a_sweep_that_cannot_work_is_refused_before_any_restart(lab_for, tmp_path):
    plain = f"model.dir={write_model(tmp_path / 'plain')}"
    for settings, message in (
        ((plain, "topk_sweep.values=64"), "has no indexer"),
        (("topk_sweep.values=64,lots",), "not a count"),
        (("topk_sweep.values=64", "topk_sweep.key=index_top_k"), "Did you mean 'index_topk'"),
    ):
        with pytest.raises(BadInput, match=message):
            design.arms(lab_for(*GRID, *settings))
