"""Points, and a tour through them on the fake engine."""

import textwrap

import pytest

from dsv4lab.base import progress
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle, points
from dsv4lab.experiments.points.point import Point, grid
from dsv4lab.experiments.points.tour import Outcome, Tour, Visit


def test_the_worked_example_starts_each_server_once(lab_for, capsys):
    example = points.__doc__.split("\n\n", 1)[1].partition("\nThat starts")[0]
    lab = lab_for(stage="mine")
    for _ in range(2):
        exec(textwrap.dedent(example), {"lab": lab})
        assert len(lab.run.records.of("launch")) == len(lab.run.records.of("ask")) == 2
        assert "max-num-seqs 16: " in capsys.readouterr().out


def test_points_are_named_as_the_profile_reads_them_and_checked_with_no_launch(lab_for):
    lab = lab_for("engine.flags.max-num-batched-tokens=2K")
    fine, refused = (
        point.checked() for point in grid(lab, {"engine.flags.max-num-seqs": [4, "4K"]})
    )
    assert (fine.name, fine.refusal) == ("max-num-seqs 4", None)
    assert refused.name == "max-num-seqs 4096" and refused.refusal.startswith("bad_argument")
    assert not lab.run.records.of()
    with pytest.raises(BadInput, match="not a count"):
        grid(lab, {"engine.flags.max-num-seqs": ["lots"]})


def test_a_failed_start_or_a_lost_server_is_the_points_fault(lab_for, tmp_path):
    def ask_twice(lab):
        yield lab.ask("Hello")
        (tmp_path / "trigger").write_text("die")
        yield needle.ask(lab, needle.Trial(512, 0))

    lab = lab_for("engine.max_restarts=0", stage="mine")
    unstartable, mortal = grid(lab, {"model.overrides.index_topk": [13, 512]})
    with Tour("trying", size=2) as tour:
        never = tour.make(Visit(unstartable, ask_twice))
        lost = tour.make(Visit(mortal, ask_twice, labels={"side": "bad"}))
    assert never.results == [] and never.fault.startswith("kv_budget")
    assert lost.failure and [record["side"] for record in lost.results] == ["bad"]
    assert len(lab.run.records.of("failure")) == 2


@pytest.mark.parametrize(
    ("size", "size_of", "counted"), [(3, None, "1 of 2"), (30, len, "2 of 28")]
)
def test_stored_answers_do_not_count_as_progress(monkeypatch, size, size_of, counted):
    def runner(visits, observe):
        for visit, reused in zip(visits, (True, False), strict=True):
            observe({"kind": "ask", "outcome": "done"}, reused)
            yield visit, Outcome([])

    shown = []
    monkeypatch.setattr(progress.Progress, "write", lambda self, line: shown.append(str(self)))
    with Tour("trying", size, size_of=size_of, runner=runner) as tour:
        list(tour.make_all([Visit(Point(None, name), list) for name in "ab"]))
        tour.write("")
    assert counted in shown[0] and " left" in shown[0]
