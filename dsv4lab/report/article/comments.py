"""Finds an author's comments, which are never published.

Markdown itself does not keep that promise: a comment that starts in mid-line ends with its
paragraph. Here a comment runs from <!-- to the next -->, and one whose end is in doubt is an error.
"""

import bisect
import re

from dsv4lab.errors import BadInput

Span = tuple[int, int]
MARKS = re.compile(
    r"""(?P<code>(?<![\\`])(?P<ticks>`++)[^\n]{1,2000}?(?<!`)(?P=ticks)(?!`))
      | (?P<start>(?<!\\)<!--) | (?P<escaped>\\<!--)
      | (?P<end>-->(?=[ \t]*$))
      | (?P<as_a_link>^\[(?://|comment)\]:[ ]*(?:\#|<>).*)""",
    re.VERBOSE | re.MULTILINE,
)
INDENTATION = re.compile(r"(?m)^[ \t]*\Z")
SPACES = re.compile(r"[ \t]*")
END_OF_LINE = re.compile(r"[ \t]*\n(?P<empty_line>\n)?")
MAX_SPACES = 80  # that are looked at on either side of a comment
FENCE = re.compile(r"^[ \t>]*(?:```|~~~)", re.MULTILINE)


def _code_blocks(text: str) -> list[Span]:
    """Where the text has a block of code. An indented comment is not taken for one."""
    from markdown_it import MarkdownIt

    starts = [0, *(match.end() for match in re.finditer("\n", text)), len(text)]
    blocks = []
    for token in MarkdownIt("commonmark").enable("table").disable("inline").parse(text):
        is_indented_code = token.type == "code_block" and "<!--" not in token.content.lstrip()[:4]
        if token.map and (token.type == "fence" or is_indented_code):
            blocks.append((starts[token.map[0]], starts[token.map[1]]))
    return blocks


def find(text: str, origin: str) -> list[Span]:
    """Where the comments are. `origin` names the text in an error."""
    blocks = _code_blocks(text)
    comments: list[Span] = []

    def block_at(place: int) -> Span | None:
        index = bisect.bisect_right(blocks, (place, len(text))) - 1
        return blocks[index] if index >= 0 and place < blocks[index][1] else None

    def line(place: int) -> int:
        return text.count("\n", 0, place) + 1

    def mistake(place: int, what: str) -> BadInput:
        return BadInput(f"{origin}, line {line(place)}: {what}")

    position = 0
    after_a_comment = False
    while match := MARKS.search(text, position):
        start, position = match.span()
        if block := block_at(start):
            position = block[1]
        elif match["as_a_link"]:
            comments.append(match.span())
        elif match["escaped"]:
            after_a_comment = False  # so the next --> is its own
        elif match["end"] and after_a_comment:
            ended = line(comments[-1][1])
            what = f"This --> ends no comment: the last one ended on line {ended}."
            raise mistake(start, f"{what} For the marks themselves, write --\\>.")
        elif match["start"]:
            end = text.find("-->", position)
            if end < 0:
                what = "This comment is not closed. End it with -->."
                raise mistake(start, f"{what} For the marks themselves, write \\<!--.")
            inner = text.find("<!--", position, end)
            if inner >= 0:
                what = f"This comment is still open where another starts, on line {line(inner)}."
                raise mistake(start, f"{what} A comment cannot hold a comment.")
            block = block_at(end)
            cuts_a_fence = block and FENCE.match(text, block[0])
            if cuts_a_fence or len(FENCE.findall(text, position, end)) % 2:
                what = f"This comment ends inside a block of code, on line {line(end)}."
                raise mistake(start, f"{what} Put its --> on a line outside that block.")
            position = end + len("-->")
            after_a_comment = True
            comments.append((start, position))
    return comments


def blanked(text: str, comments: list[Span]) -> str:
    """The text with only the line breaks of its comments, so that each line keeps its number."""
    pieces = []
    position = 0
    for start, end in comments:
        pieces.append(text[position:start])
        pieces.append("\n" * text.count("\n", start, end))
        position = end
    return "".join(pieces) + text[position:]


def _with_its_lines(text: str, start: int, end: int) -> Span:
    """A comment that stands alone takes its line with it, and leaves no second empty line."""
    indentation = INDENTATION.search(text, max(start - MAX_SPACES, 0), start)
    if not indentation:
        return start, end
    rest = END_OF_LINE.match(text, end)
    if not rest:  # what follows moves up to the comment's place
        return start, end + len(SPACES.findall(text, end, end + MAX_SPACES)[0])
    follows_a_gap = text.endswith("\n\n", 0, indentation.start())
    if rest["empty_line"] and not follows_a_gap:  # that line still parts two paragraphs
        return indentation.start(), rest.start("empty_line")
    return indentation.start(), rest.end()


def removed(text: str, comments: list[Span]) -> tuple[str, list[int]]:
    """The text without its comments, and the number that each of its lines had."""
    pieces = []
    numbers = [1]
    position = 0
    line = 1  # that `position` is on
    spans = [_with_its_lines(text, start, end) for start, end in comments]
    for start, end in [*spans, (len(text), len(text))]:
        piece = text[position:start]
        pieces.append(piece)
        numbers += range(line + 1, line + 1 + piece.count("\n"))
        line += text.count("\n", position, end)
        if not piece or piece.endswith(
            "\n"
        ):  # the last line is empty, and begins after the comment
            numbers[-1] = line
        position = end
    return "".join(pieces), numbers
