"""The text of repro.py."""

import itertools

from dsv4lab.base.files import Json
from dsv4lab.report.bug_report import lifting, runner
from dsv4lab.report.bug_report.symptom import Request, Symptom

ABOUT = '''#!/usr/bin/env python3
"""Shows whether a server has the fault of issue.md. It needs Python 3.10, and no package.

    python repro.py http://127.0.0.1:8000

Exit status: 1 the fault is there, 0 it is gone, 3 cannot tell. VLLM_API_KEY is sent if it is set.
The first function says what a right answer is. The requests are in PLAN, at the end.
"""'''


def plan_of(symptom: Symptom, model: str, timeout_s: float) -> Json:
    """What the runner is told. A round lists its requests by their numbers."""
    requests: list[Request] = []
    for request in itertools.chain.from_iterable(symptom.rounds):
        if request not in requests:
            requests.append(request)
    return {
        "fault": "no answer" if symptom.is_lost else "wrong answer",
        "model": model,
        "timeout_s": timeout_s,
        "tries": symptom.tries,
        **symptom.options,
        "rounds": [list(map(requests.index, sent_together)) for sent_together in symptom.rounds],
        "requests": [request._asdict() for request in requests],
    }


def text(plan: Json, judge: runner.Judge) -> str:
    """The script. The plan goes in through `repr`, so nothing in a prompt can become code."""
    lines = [f"    {key!r}: {value!r}," for key, value in plan.items() if key != "requests"]
    lines.append("    'requests': [")
    for request in plan["requests"]:
        lines.append(f"        {{'expect': {request['expect']!r},")
        lines.append(f"         'body': {request['body']!r}}},")
    data = "\n".join(["PLAN = {", *lines, "    ],", "}"])
    start = f'if __name__ == "__main__":\n    raise SystemExit(main(PLAN, {judge.__name__}))\n'
    return f"{ABOUT}\n\n{lifting.lifted([judge, runner.main])}\n\n\n{data}\n\n{start}"
