"""Writes the catalogue's table into docs/patches.md: python tests/patches/catalogue_page.py"""

import re

from dsv4lab import workspace
from dsv4lab.patches import catalogue

PAGE = workspace.PACKAGE.parent / "docs" / "patches.md"
HEAD = "| Patch | Affects answers | Evidence |\n|---|---|---|\n"


def up_to_date():
    """The page's text, with the table as the catalogue has it now."""
    table = HEAD
    for id, patch in catalogue.patches().items():
        table += f"| `{id}` | {'yes' if patch.affects_answers else 'no'} | {patch.evidence} |\n"
    text, num_tables = re.subn(rf"{re.escape(HEAD)}(\|.*\n)*", lambda _: table, PAGE.read_text())
    assert num_tables == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date())
