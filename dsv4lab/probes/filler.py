"""Text to hide needles in: seeded sentences in English or Chinese, or the user's own.

Filler is one deck of text, repeated without end and addressed by UTF-8 offset. Generated sentences
are made of phrases that tokenizers do not merge with their neighbours. Dealing the phrases of a
stretch into new sentences therefore changes the text but not its token count, and one count of the
deck serves a prompt of any length.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from random import Random

DECK_SENTENCES = 120
LONGEST_WORD_BYTES = 24
SENTENCE_END = re.compile(rb"(?<=[.!?])(?=\s)|(?<=\xe3\x80\x82)|(?<=\S)(?=\n)")


def _column(template: str, phrases: str) -> list[str]:
    return [template.format(phrase.strip()) for phrase in phrases.split("/")]


PHRASES = {
    "en": (
        _column(
            " {}",
            """Today / Yesterday / Later / Once / At dawn / By noon / In spring / Last week
            / That night / On Monday / In winter / Meanwhile / After lunch / Soon / At dusk
            / In autumn / Eventually / On Friday / Before dinner / Last year""",
        ),
        _column(
            " {}",
            """the baker / a sailor / our teacher / the farmer / my cousin / a painter / the doctor
            / her brother / the driver / a student / his aunt / the mayor / a tailor / the cook
            / two friends / the children / a visitor / the judge / some workers / the nurse
            / a writer / the twins / our guide / the miller""",
        ),
        _column(
            " {}",
            """painted / carried / repaired / bought / cleaned / sold / measured / borrowed / moved
            / admired / dropped / wrapped / sketched / lifted / ordered / returned / polished
            / noticed / packed / delivered""",
        ),
        _column(
            " {}",
            """a ladder / the old chair / three baskets / a lamp / the mirror / some plates
            / a wooden box / the carpet / a bicycle / the clock / four barrels / a kettle
            / the curtains / a violin / the bench / several books / a blue vase / the cart
            / a drum / the tent / five candles / a saddle / the desk / a small boat""",
        ),
        _column(
            " {}.",
            """in town / at home / near the bridge / upstairs / outside / with care / in a hurry
            / by the lake / at the market / for a friend / again / in the rain / at school
            / behind the barn / without help / on the hill / downstairs / at the station
            / in silence / by the road""",
        ),
    ),
    "zh": (
        _column(
            " {}",
            """清晨 / 昨天 / 后来 / 中午 / 开春时 / 上个星期 / 那天夜里 / 入冬后 / 午饭后 / 不久
            / 傍晚 / 去年秋天 / 周末 / 节日前 / 天黑前 / 月初""",
        ),
        _column(
            "，{}",
            """木匠修好了门 / 老师搬来了书 / 船夫补好了网 / 表哥买了一盏灯 / 厨师洗净了碗
            / 邻居借走了梯子 / 画家画了一座桥 / 司机运来了木箱 / 学生擦亮了窗 / 姑姑晒了被子
            / 农夫收了稻子 / 裁缝量了布 / 孩子们放起了风筝 / 医生骑车出了门 / 客人泡了一壶茶
            / 工人铺好了路 / 向导搭起了帐篷 / 店主换了招牌 / 爷爷浇了花 / 邮递员送来了包裹""",
        ),
        _column(
            "，{}。",
            """河面起了雾 / 街上很安静 / 远处传来钟声 / 天下起了小雨 / 院里落满了叶 / 集市十分热闹
            / 风渐渐停了 / 山上还有积雪 / 大家都很高兴 / 屋里飘着饭香 / 湖边停着小船 / 云慢慢散开
            / 车站挤满了人 / 田里一片金黄 / 树上有鸟在叫 / 炉火烧得正旺""",
        ),
    ),
}


@dataclass(frozen=True)
class Filler:
    """An endless text. `sentences` holds the deck's phrases, and is empty for the user's text."""

    deck: bytes
    sentences: tuple[tuple[str, ...], ...] = ()

    def word_start(self, offset: int) -> int:
        """The last place at or before `offset` where a cut splits no word."""
        size = len(self.deck)
        nearby = range(offset, max(offset - LONGEST_WORD_BYTES, -1), -1)
        for at in nearby:
            here, before = self.deck[at % size], self.deck[(at - 1) % size]
            if at % size == 0 or here >= 0xE3 or here <= 0x20 < before:  # CJK has no spaces
                return at
        return self.character_start(offset)

    def character_start(self, offset: int) -> int:
        size = len(self.deck)
        return next(at for at in range(offset, -1, -1) if self.deck[at % size] & 0xC0 != 0x80)

    def sentence_start(self, offset: int, reach: int) -> int:
        """The sentence boundary nearest to `offset`, or `offset` when none is within reach."""
        lap, within = divmod(offset, len(self.deck))
        reach = min(reach, 4096)
        matches = SENTENCE_END.finditer(self.deck, max(within - reach, 0), within + reach + 1)
        places = [0, len(self.deck), *(match.start() for match in matches)]
        nearest = min(places, key=lambda place: abs(place - within))
        return lap * len(self.deck) + nearest if abs(nearest - within) <= reach else offset

    def piece(self, start: int, end: int, rng: Random | None = None) -> str:
        """The text between two cuts. With `rng`, its whole sentences are dealt afresh."""
        size = len(self.deck)
        if rng is None or not self.sentences:
            laps = self.deck * (-(-end // size) - start // size)
            return laps[start % size :][: end - start].decode()
        starts = [0, *accumulate(len("".join(row).encode()) for row in self.sentences)]
        count = len(self.sentences)
        first = start // size * count + bisect_left(starts, start % size)
        last = end // size * count + bisect_right(starts, end % size) - 1
        if last <= first:
            return self.piece(start, end)
        rows = [self.sentences[index % count] for index in range(first, last)]
        columns = [list(column) for column in zip(*rows, strict=True)]
        for column in columns:
            rng.shuffle(column)
        head_end, tail_start = (at // count * size + starts[at % count] for at in (first, last))
        body = "".join(chain.from_iterable(zip(*columns, strict=True)))
        return self.piece(start, head_end) + body + self.piece(tail_start, end)


@lru_cache(maxsize=8)
def generated(language: str, seed: int) -> Filler:
    rng = Random(f"filler {seed}")
    sentences = tuple(
        tuple(rng.choice(column) for column in PHRASES[language]) for _ in range(DECK_SENTENCES)
    )
    return Filler("".join(chain.from_iterable(sentences)).encode(), sentences)


def own(text: str) -> Filler:
    """The user's text in its own order, repeated when a prompt needs more of it."""
    return Filler((" " + text.strip()).encode())
