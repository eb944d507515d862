"""Finds the commas that a list or a mapping would take for its own, though they were not meant so.

`262,144` is one number to a person, and two to a parser. `64,128` is two numbers to both.
"""

import itertools
import re
from collections.abc import Iterator

import yaml

RUN_OF_NUMBERS = re.compile(r"(?<![\w.])[0-9]{1,20}(?:,[0-9]{1,20})+(?![0-9])")
WITH_SEPARATORS = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+"
LARGEST_STEP = 10  # from one value of a usual list to the next


def _may_be_one_number(run: str) -> bool:
    """Whether digits with commas between them may hold a number with thousands separators."""
    if re.search(r",0\d\d(?!\d)", run):  # no item of a list starts with a zero
        return True
    if not re.search(rf"(?<!\d){WITH_SEPARATORS}(?!\d)", run):
        return False
    numbers = [int(part) for part in run.split(",")]
    if all(number.bit_count() <= 1 for number in numbers):  # powers of two, as in 128,256,512
        return False
    if not re.fullmatch(WITH_SEPARATORS, run):  # 1,8,100 is a list, and 512,8,192 is not
        return numbers not in (sorted(numbers), sorted(numbers, reverse=True))
    if len(numbers) <= 3 and int(run.replace(",", "")) % 1024 == 0:  # as in 65,536
        return True
    return not all(a < b <= LARGEST_STEP * a for a, b in itertools.pairwise(numbers))


def ambiguity(text: str) -> str | None:
    """What to tell the user, if a list's text may have a number with thousands separators."""
    for run in RUN_OF_NUMBERS.findall(text.replace("，", ",")):
        if _may_be_one_number(run):
            return (
                f"{run[:60]} may be one number or several. Leave out thousands separators, "
                "or put a space after each comma of the list"
            )
    return None


def _plain_text(items: list[yaml.Node]) -> Iterator[str]:
    """A list's unquoted items as they were written, with a comma where no space followed it."""
    end = None
    for item in items:
        yield "," if end == item.start_mark.index - 1 else " "
        if isinstance(item, yaml.ScalarNode) and not item.style:
            yield item.value
        end = item.end_mark.index


def mistake(node: yaml.Node, text: str) -> str | None:
    """What to tell the user, if a comma in these brackets or braces may have cut a value in two.

    `text` is the YAML that the node was read from.
    """
    if not (isinstance(node, yaml.CollectionNode) and node.flow_style):
        return None
    if isinstance(node, yaml.SequenceNode):
        return ambiguity("".join(_plain_text(node.value)))
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or value.value != "":
            continue
        is_an_alias = value.end_mark.index < key.end_mark.index  # its value lies earlier
        if is_an_alias or ":" in text[key.end_mark.index : value.end_mark.index]:
            continue
        if ":" in key.value:
            return f"{key.value[:60]!r} needs a space after its colon"
        return (
            f"{key.value[:60]!r} has no value, since a comma ends a value inside braces. "
            "Put text that has a comma in quotes, and leave out thousands separators"
        )
    return None
