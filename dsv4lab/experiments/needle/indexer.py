"""Whether the model's indexer had any say in finding a needle."""

from dsv4lab.conclusion import Sentence, say
from dsv4lab.model import COMPRESSION, TOPK, coverage
from dsv4lab.profile import Profile
from dsv4lab.server import weights


def idle_indexer(profile: Profile, tokens: int) -> list[Sentence]:
    """A warning, if our server's index_topk is so high that prompts of this length keep all."""
    config = (weights.known_config(profile.model) or {}) if profile.launches else {}
    topk = (config | profile.model.overrides).get(TOPK) if profile.launches else None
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
