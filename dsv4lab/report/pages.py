"""Rendering a template, in English or in Chinese."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from dsv4lab import display, model
from dsv4lab.base.language import LANGUAGES, translate
from dsv4lab.conclusion import seconds_label, tokens_label
from dsv4lab.report import statuses

TEMPLATES = Path(__file__).parent / "templates"
INFIX = {"en": "", "zh": ".zh"}  # of a page's or a picture's file
PAGES = {language: f"index{infix}.html" for language, infix in INFIX.items()}
# Columns whose plain text is the workbench's own words, and so is translated.
WORDED_COLUMNS = (
    *("status", "result", "verdict", "state", "gate", "check", "outcome", "cold", "cached"),
    *("confirmed", "level", "served_from", "cache", "flaw", "what", "detail", "phase", "why"),
    *("here", "study"),
)


def cell(language: str, column: str, value: Any) -> str:
    """A table's cell as text in a language."""
    is_sentence = display.plain(value) is not value
    if is_sentence or (isinstance(value, str) and column in WORDED_COLUMNS):
        return translate(language, value)
    text = display.cell_text(column, value)
    return translate(language, text) if isinstance(value, bool) else text


def heading(language: str, column: str) -> str:
    """A column's name as text in a language. A setting keeps its own spelling."""
    if column == model.TOPK or "." in column:
        return column
    return translate(language, column).replace("tok_s", "tok/s").replace("_", " ")


@cache
def _templates(language: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(tokens=tokens_label, seconds=seconds_label)
    templates.globals.update(
        t=partial(translate, language),
        translate=translate,
        cell=partial(cell, language),
        heading=partial(heading, language),
        lang=language,
        other=next(each for each in LANGUAGES if each != language),
        pages=PAGES,
        page=PAGES[language],
        infix=INFIX[language],
        marks=statuses.MARKS,
        stopped=statuses.STOPPED,
        style=Markup((TEMPLATES / "style.css").read_text(encoding="utf-8")),
    )
    return templates


def render(language: str, template: str, **values: Any) -> str:
    return _templates(language).get_template(template).render(**values)
