"""Which change makes a server wrong, and does a fix mend it?

    found = bisect.search("good.yaml", "bad.yaml")
    found.guilty   # ["engine.flags.kv-cache-dtype"]
    found.profile  # BAD without that change
    bisect.try_fix(found.run, diffs="fix.patch").facts["mended"]

A mixture is GOOD with some of BAD's changes. Each start of one is judged as right or wrong, and
halves the suspects. It has no stage.py, so `dsv4lab run` never starts it.

    ends.py, changes.py        read the two ends, list what differs, and make a mixture's profile
    narrowing.py, evidence.py  choose the mixtures, and say when enough is known. Both are pure
    starting.py                starts a mixture, and stores what its judge said
    choosing.py                picks among judges.py and own_judges.py
    bisecting.py, fixes.py     the two commands' work; storing.py and concluding.py end it
"""

from dsv4lab.experiments.bisect.bisecting import differences, search
from dsv4lab.experiments.bisect.fixes import try_fix
from dsv4lab.experiments.bisect.storing import show

__all__ = ["differences", "search", "show", "try_fix"]
