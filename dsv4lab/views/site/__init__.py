"""The report: a static site of every run."""

from dsv4lab.views.site.building import build, conclude, listing

__all__ = ["build", "conclude", "listing"]
