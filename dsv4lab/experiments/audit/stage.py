"""The settings of the audit, and its place in a run."""

from typing import Annotated

from pydantic import Field

from dsv4lab.experiments import Experiment, deferred
from dsv4lab.profile.fields import Count, Lengths, Positive
from dsv4lab.profile.sections import ExperimentSettings, Recalled


class AuditSettings(ExperimentSettings):
    section = "audit"

    enabled: bool = False
    lengths: Annotated[Recalled[Lengths], Field(max_length=16)] = [2048, 8192]
    streams: Annotated[Positive, Field(le=1024)] = 32
    samples: Annotated[Count, Field(le=10_000)] = 240
    output_tokens: Annotated[Count, Field(ge=64, le=1 << 20)] = 6000


Experiment(
    "06b",
    "audit",
    "Audit",
    settings=(AuditSettings,),
    switch="audit.enabled",
    asks=("audit", "audit_steps"),
    helper_kinds=("audit_round", "audit_drafts"),
    paired=deferred("dsv4lab.experiments.audit:paired"),
).register()
