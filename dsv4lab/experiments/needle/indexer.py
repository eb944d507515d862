"""Whether the model's indexer had any say in finding a needle."""

from dsv4lab.conclusion import Sentence, say
from dsv4lab.model import COMPRESSION, TOPK, coverage
from dsv4lab.profile import Profile
from dsv4lab.server import launcher, weights


def idle_indexer(profile: Profile, tokens: int) -> list[Sentence]:
    """A warning, if our server's index_topk is so high that it keeps a whole prompt of `tokens`."""
    if not launcher.of(profile).starts_server:
        return []
    config = (weights.known_config(profile.model) or {}) | profile.model.overrides
    topk = config.get(TOPK)
    if not isinstance(topk, int) or coverage(topk, tokens) < 1:
        return []
    return [
        say(
            "The indexer was not tried: with index_topk {topk} it keeps everything up to "
            "{tokens:,} tokens. Add a longer length.",
            topk=topk,
            tokens=COMPRESSION * topk,
        )
    ]
