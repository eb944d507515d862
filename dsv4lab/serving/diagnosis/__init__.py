"""Why an engine or a request failed."""

from dsv4lab.serving.diagnosis.verdict import (
    Diagnosis,
    diagnose_file,
    diagnose_request,
    diagnose_stream,
    diagnose_text,
)

__all__ = ["Diagnosis", "diagnose_file", "diagnose_request", "diagnose_stream", "diagnose_text"]
