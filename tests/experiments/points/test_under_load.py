"""One visit of a contest."""

import re

import pytest
from fake_server import find_keys
from helpers import lab_on

from dsv4lab.experiments.points import under_load
from dsv4lab.experiments.points.point import Point
from dsv4lab.experiments.points.tour import Tour
from dsv4lab.experiments.points.under_load import Demands


@pytest.mark.parametrize(
    ("reply", "fault", "judged"),
    [
        ({"content": " the" * 200, "finish": "length"}, "a loop", True),
        ({"status": 500}, "got no answer", True),
        ({"status": 429}, "refused", False),
    ],
)
def test_a_level_that_is_not_sound_is_never_ranked(serve, reply, fault, judged):
    server = serve(answer=lambda text: dict(reply) if re.match(r"\d+\.", text) else find_keys(text))
    lab = lab_on(server, stage="contest")
    ending = under_load._put_under_load(lab, Demands(2, None, []), 0, lab.endpoint.start)
    assert fault in ending["fault"] and ending["judged"] == judged and "level" not in ending


def test_a_visit_that_got_no_answer_is_made_again(lab_for, tmp_path):
    point = Point(lab_for(stage="contest"), "own")
    demands = Demands(streams=1, rate=None, lengths=[])
    (tmp_path / "trigger").write_text("die")
    with Tour("visiting") as tour:
        assert "was lost" in under_load.measure(tour, point, demands, turn=0).fault
        assert under_load.measure(tour, point, demands, turn=0).level["completed"] == 2
