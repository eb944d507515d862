"""Which setting a swept key names."""

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, suggest
from dsv4lab.model import TOPK
from dsv4lab.profile import Profile
from dsv4lab.profile.flags import spelt
from dsv4lab.server import weights

OVERRIDES = "model.overrides."
FLAGS = "engine.flags."


def swept_path(profile: Profile, config: Json, key: str, origin: str) -> str:
    """The dotted setting that a swept key names: a key of config.json, or else a flag.

    "index_topk" names model.overrides.index_topk, and "max_num_seqs" engine.flags.max-num-seqs.
    """
    key = key.strip()
    if key.startswith(("engine.env.", OVERRIDES, "patches.")):
        return key
    name = key.removeprefix(FLAGS).lstrip("-").replace("-", "_")
    is_written_as_a_flag = key.startswith(("--", "engine."))
    if name in config and not is_written_as_a_flag:
        return OVERRIDES + name
    if name == TOPK:
        raise BadInput(weights.NO_INDEXER.format(model=weights.title(profile.model)))
    hint = suggest(name, config, cutoff=0.85)
    if key == name and hint:
        raise BadInput(f"{origin}: config.json has no '{key}'.{hint}")
    return FLAGS + spelt(key.removeprefix(FLAGS))
