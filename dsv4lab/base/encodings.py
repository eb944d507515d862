"""Which of UTF-8, UTF-16 and GBK some bytes are in.

charset-normalizer gives each reading that is valid, and its `chaos`: how little it looks like text.
Its own first choice is not used, since that takes some short UTF-8 for UTF-16, and Latin-1 for GBK.
"""

import codecs
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

UTF_8 = "utf-8-sig"  # with or without a BOM
GBK = "gb18030"  # which includes it
UTF_16 = {"utf_16_le": "utf-16-le", "utf_16_be": "utf-16-be"}
# gb2312 is the everyday part of GBK. cp1252 is only a rival, which shows that text is not Chinese.
WITHOUT_ZEROS = ["utf_8", "gb2312", "gb18030", "cp1252"]
MOST_CHAOS = 0.2  # of a reading with rare Chinese characters, which is often damaged UTF-8


def encoding_of(data: bytes) -> str | None:
    """Python's codec for these bytes. None if they are in none of the three."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data:  # in text, only UTF-16 has zeros. But a crash can leave some in a log
        texts = {name: str(match) for name, match in _readings(data, ["utf_8", *UTF_16]).items()}
        names = [name for name, text in texts.items() if name == "utf_8" or "\0" not in text]
        # A wrong reading turns ASCII into Chinese, and so is longer.
        shortest = min(names, key=lambda name: len(texts[name].encode()), default=None)
        return UTF_16.get(shortest, UTF_8) if shortest else None
    if data.isascii():
        return UTF_8
    telling = [line for line in data.splitlines(keepends=True) if not line.isascii()]
    readings = _readings(b"".join(telling), WITHOUT_ZEROS)
    if "utf_8" in readings:
        return UTF_8
    return GBK if _is_chinese({name: match.chaos for name, match in readings.items()}) else None


def _readings(data: bytes, candidates: list[str]) -> dict[str, "CharsetMatch"]:
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=candidates, threshold=100, preemptive_behaviour=False)
    return {name: match for match in matches for name in match.could_be_from_charset}


def _is_chinese(chaos: dict[str, float]) -> bool:
    as_western = chaos.get("cp1252", math.inf)
    if "gb2312" in chaos and chaos["gb2312"] <= as_western:
        return True
    return chaos.get("gb18030", math.inf) < min(as_western, MOST_CHAOS)
