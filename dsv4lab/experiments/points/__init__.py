"""Restarting a server through a set of points. A point is one choice of settings.

    from dsv4lab.experiments.points.point import grid
    from dsv4lab.experiments.points.tour import Tour, Visit

    def ask(lab):
        yield lab.ask("What is 2 + 2?")

    points = [point.checked() for point in grid(lab, {"engine.flags.max-num-seqs": [4, 16]})]
    visits = [Visit(point, ask) for point in points if not point.refusal]
    with Tour("trying batch sizes", size=len(visits)) as tour:
        for visit in visits:
            outcome = tour.make(visit)
            tour.write(f"{visit.point.name}: {outcome.fault or outcome.results[0]['answer']}")

That starts two servers, one after the other. A second time it starts none, since both answers are
stored. A server that does not start, or is lost, becomes its point's `fault`, and the tour goes on.

    point.py       the points, and what the preflight says of each
    tour.py        visits, their failures and the time left
    on_ray.py      the same visits, each on a node of a Ray cluster
    keys.py        which setting a key such as "index_topk" names

To find the fastest point whose answers are right, as the tuning and the GEMM check do:

    contest.py     visits in rounds, the audit of the winner, and its profile
    under_load.py  one visit: the gates, needles and one level of load
    rounds.py      which points go on to the next round
"""
