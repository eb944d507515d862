"""Stands in for the one function that a drafter's imports need of this module."""


def get_cdna_version() -> int:
    return 3
