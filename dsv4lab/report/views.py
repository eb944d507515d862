"""What the templates are given. It is all plain JSON, so that it can be scrubbed and cached."""

from collections.abc import Mapping
from typing import Any, Literal, Required, TypedDict

from dsv4lab.base.files import Json

Line = Json  # a stored sentence: its `text`, its `template` and its `values`
Title = str | Mapping[Any, str]  # one text, or a text for each language


class FailureView(TypedDict):
    """A failure that nobody asked for."""

    stage: str
    kind: str  # as the diagnosis names it
    cause: str
    what: str
    times: int
    settings: Json
    lines: list[str]  # of the log or the answer, that show it
    fix: str
    log: str | None


class MatrixCell(TypedDict):
    """The trials at one length, and at one depth or value."""

    look: Literal["pass", "miss", "open"]
    label: list[str]
    trials: list[Json]  # their rows; one that missed may also name its `log` and its `prompt`
    more: bool  # there are more trials than these


class MatrixRow(TypedDict):
    name: Any
    cells: list[MatrixCell | None]


class Matrix(TypedDict):
    arm: str | None
    lengths: list[int]
    rows: list[MatrixRow]


class Exhibit(TypedDict, total=False):
    """A figure, a table, a text, or a table of trials."""

    kind: Required[Literal["figure", "table", "text", "trials"]]
    file: Required[str]  # its files' name with no suffix, such as figure-heatmap
    title: Required[Line]
    folded: bool
    from_records: bool  # the report made it from the stored requests of a stage that did not end
    # A text
    text: str
    # A figure
    english_only: bool
    # A table
    rows: list[Json]
    columns: list[str]
    badged: str  # the column whose cells are shown as badges
    pair: dict[str, str]  # a measured figure and a published one, which stand under it
    # Trials
    by: str  # the column that gives a matrix its rows
    matrices: list[Matrix]


class StageView(TypedDict):
    """One stage of a run, without its exhibits' content."""

    name: str
    title: str
    about: str | None
    place: int
    leads: list[str] | None
    status: str
    seconds: float | None
    reason: str | None
    parameters: Json
    ran: bool
    concluded: bool  # its last attempt left the conclusion
    stale: bool  # its results are those of an earlier attempt
    damaged: str | None  # the name of a file that is lost or empty
    conclusion: Json | None
    exhibits: list[Exhibit]
    finding: list[Line]
    failures: list[FailureView]
    source: Line | None  # where it was measured
    workload: str | None
    notebook: str | None  # the executed one, with no suffix
    logs: list[str]


class MainFigure(TypedDict):
    stage: str
    file: str
    title: Line


class RunSummary(TypedDict):
    """A run's card on the index, and the frame of its own page."""

    name: str
    title: Title
    about: str | None
    created: str
    published: bool
    caveat: str | None
    notes: dict[str, list[str]]
    status: str
    source: Line
    facts: list[Json]  # rows with `what` and `value`
    stages: list[StageView]
    stopped: list[str]  # the stages that failed, were interrupted or are still running
    unjudged: list[str]
    lead: str | None  # the stage whose finding is the run's
    finding: list[Line]
    figure: MainFigure | None
    badges: list[Json]
    headlines: list[tuple[str, list[Line]]]  # by topic
    failures: list[FailureView]
    provoked: list[Line]
    bottlenecks: list[Line]
    command: str | None
    # Digests. A run keeps its card until later runs of its `server` settle all that it `asks`.
    server: str
    asks: list[str]
    settles: list[str]
