"""What is stored of a phase that was profiled."""

from dsv4lab.runs import Run
from dsv4lab.runs.records import SizedRequest

PREFILL = "prefill"
DECODE = "decode"


class Profiled(SizedRequest, total=False):
    phase: str
    trace: str  # its folder in the run
    unprofiled_s: float | None  # what a prefill takes with no profiler
    unprofiled_step_s: float  # the same, of one step of decoding
    decode_steps: int
    streams: int


ByPhase = dict[str, Profiled]


def has_its_trace(run: Run, record: Profiled) -> bool:
    """Whether the trace was captured, and has not been deleted since."""
    return "trace" in record and (run.path / record["trace"]).is_dir()


def captured(run: Run) -> ByPhase:
    """The run's latest record of each phase whose trace is still there."""
    records = run.records.of("profiled")
    return {record["phase"]: record for record in records if has_its_trace(run, record)}
