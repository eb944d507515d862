"""Takes out of YAML what pasting adds to it, and leaves quoted text and text blocks as they are."""

import contextlib
import itertools
import re
from bisect import bisect_left
from collections.abc import Iterator

import yaml

# Word processors and chat windows turn spaces into these.
LIKE_SPACES = {"\u00a0": " ", "\u3000": "  ", "\u200b": ""}
TAB_WIDTH = 2
FENCE = re.compile(r"(?m)^```\w*[ \t\u00a0]*$")
INDENTED_LINE = re.compile(r"( *)([^ \n].*)")
MAX_DEPTH = 64  # more than any reader allows. YAML's scanner is slow on deeper text


def tidy(text: str) -> str:
    """YAML without its Markdown fence, and with plain spaces between its keys and values."""
    text = FENCE.sub("", text)
    if not any(character in text for character in ("\t", *LIKE_SPACES)):
        return text
    pieces = list(_with_spaces(text, keep_tabs=_is_yaml(text)))
    starts = list(itertools.accumulate(map(len, pieces), initial=0))
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):  # its reader reports it
        for start, end in _literal_spans("".join(pieces)):
            for index in range(bisect_left(starts, start), bisect_left(starts, end)):
                pieces[index] = text[index]
    return "".join(pieces)


def _with_spaces(text: str, keep_tabs: bool) -> Iterator[str]:
    """What takes the place of each character."""
    column = 0
    for character in text:
        piece = LIKE_SPACES.get(character, character)
        if character == "\t" and not keep_tabs:
            piece = " " * (TAB_WIDTH - column % TAB_WIDTH)
        column = 0 if character == "\n" else column + len(piece)
        yield piece


def _scalars(text: str) -> Iterator[yaml.ScalarEvent]:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            return
        if isinstance(event, yaml.ScalarEvent):
            yield event


def _is_yaml(text: str) -> bool:
    try:
        list(_scalars(text))
    except (yaml.YAMLError, ValueError, OverflowError):
        return False
    return True


def _literal_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where each line of quoted text, or of a text block, lies. Its indentation is left out."""
    for scalar in _scalars(text):
        if not (scalar.style and scalar.start_mark and scalar.end_mark):
            continue
        lines = list(INDENTED_LINE.finditer(text, scalar.start_mark.index, scalar.end_mark.index))
        if scalar.style in "'\"":
            yield from (line.span(2) for line in lines)
            continue
        for line in lines[1:]:  # the first has only the block's | or >
            indentation = lines[1][1]
            yield line.start() + len(indentation), line.end()
