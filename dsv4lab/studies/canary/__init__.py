"""The canary: does this GPU, image, patches and flags compute DeepSeek-V4 correctly?"""

from dsv4lab.studies.canary.examining import Result, examine, serving
from dsv4lab.studies.canary.verdict import conclude, listing, summary, table

__all__ = ["Result", "conclude", "examine", "listing", "serving", "summary", "table"]
