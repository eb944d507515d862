"""A tryout's table, and its conclusion: which kernels are on from now."""

from dsv4lab.conclusion import Conclusion, Sentence, clip, from_json, say
from dsv4lab.frames import Frame, to_frame
from dsv4lab.patches import fast
from dsv4lab.patches.tryouts import Row, Tryout
from dsv4lab.verdicts import Check

COLUMNS = ("kernel", "tokens", "status", "current_ms", "ms", "speedup", "distance", "tile")
STATUS_LABELS = {
    "on": say("switched on"),
    "slower": say("not faster"),
    "wrong": say("not right"),
    "crashed": say("crashed"),
    "unlike": say("vLLM differs"),
    "failed": say("not tried"),
}


def table(tryout: Tryout | None) -> Frame:
    """A row for each kernel and size."""
    rows = tryout.rows if tryout else []
    return to_frame(map(_shown, rows), *COLUMNS)


def _shown(row: Row) -> dict[str, object]:
    tile = row.tile or {}
    return row.model_dump() | {
        "status": STATUS_LABELS[row.status],
        "speedup": row.current_ms / row.ms if row.ms and row.current_ms else None,
        "distance": row.error,
        "tile": ", ".join(f"{name} {size}" for name, size in tile.items()),
    }


def conclude(tryout: Tryout) -> Conclusion:
    """Say which kernels are on from now. It fails only if the canary did."""
    lines = _lines(tryout)
    return Conclusion(
        lines,
        _warnings(tryout),
        checks=_checks(tryout),
        headlines=[("Kernels", lines[0])],
        facts={
            "trial": tryout.name,
            "on": list(tryout.tiles()) if tryout.canary else [],
            "canary": tryout.canary,
        },
    )


def _lines(tryout: Tryout) -> list[Sentence]:
    counts = {
        "count": len(tryout.tiles()),
        "tried": len(tryout.kernels()),
        "gpu": tryout.stack["gpu"],
    }
    if not tryout.tiles():
        return [say("None of {tried} kernels was right and faster on {gpu}.", **counts)]
    if tryout.canary:
        return [
            say(
                "{count} of {tried} kernels are right and faster on {gpu}, and the canary passes.",
                **counts,
            ),
            say("New runs use them, unless patches.skip has fast_kernels."),
        ]
    if tryout.canary is None:
        return [say("The canary has no verdict with the kernels, so all stay off.")]
    reasons = tryout.canary_said[1:]  # the canary's first line only says that it failed
    return [
        say("The canary fails with the kernels, so all stay off. See if it passes without them."),
        *map(from_json, reasons),
    ]


def _warnings(tryout: Tryout) -> list[Sentence]:
    warnings = []
    if tryout.canary is not False:
        for gap in tryout.canary_said:
            warnings.append(say("{arm}: {line}", arm=say("Canary"), line=from_json(gap)))
    one_of_each_kind = {(row.kernel, row.status): row for row in tryout.rows}
    warnings += filter(None, map(_warning_of, one_of_each_kind.values()))
    if tryout.stack["emulated"]:
        warnings.append(say("The GPU was emulated, so these times say nothing of an AMD GPU."))
    return warnings


def _warning_of(row: Row) -> Sentence | None:
    values: dict[str, str | float] = {
        "kernel": row.kernel,
        "tokens": row.tokens,
        "reason": clip(row.reason or "", 300),
    }
    match row.status:
        case "wrong":
            return say("{kernel} differs from its reference on this GPU, and is off.", **values)
        case "crashed":
            return say("{kernel} ended the trial's process, and is off: {reason}", **values)
        case "unlike":
            return say(
                "vLLM's own code for {kernel} differs from the reference, so the kernel is off.",
                **values,
            )
        case "failed":
            return say(
                "{kernel} could not be tried at {tokens} tokens, and is off there: {reason}",
                **values,
            )
    return None


def _checks(tryout: Tryout) -> list[Check]:
    """One check a kernel, and the canary's. A kernel that is wrong or slow is off, and no fault."""
    if not tryout.rows:
        return [Check.not_offered(say("the fast kernels"), say("This vLLM has no place for any."))]
    checks = [_check_of(kernel, tryout) for kernel in tryout.kernels()]
    if tryout.tiles():
        name = say("the canary with the kernels on")
        if tryout.canary is None:
            checks.append(Check.not_made(name, say("Run this again, which asks only the canary.")))
        else:
            checks.append(Check.fact(name, tryout.canary))
    return checks


def _check_of(kernel: str, tryout: Tryout) -> Check:
    statuses = [row.status for row in tryout.rows if row.kernel == kernel]
    num_planned = len(fast.KERNELS[kernel]["sizes"])
    num_judged = len(statuses) - statuses.count("failed")
    missing = ""
    if "failed" in statuses:
        missing = say("To try it anew, run `dsv4lab fast-kernels PROFILE --again`.")
    elif "unlike" in statuses and not tryout.canary:  # a passed canary has run vLLM's code there
        missing = say("vLLM's own code may be wrong. Run `dsv4lab canary PROFILE`.")
    return Check(kernel, num_planned, num_judged, missing=missing)
