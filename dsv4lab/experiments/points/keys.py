"""Which setting a swept key names."""

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput, suggest
from dsv4lab.profile import Profile
from dsv4lab.profile.flags import spelt
from dsv4lab.server import weights


def swept_path(profile: Profile, config: Json, key: str, origin: str) -> str:
    """The dotted setting that a swept key names: a key of config.json, or else a flag."""
    key = key.strip()
    if key.startswith(("engine.env.", "model.overrides.", "patches.")):
        return key
    name = key.removeprefix("engine.flags.").lstrip("-").replace("-", "_")
    if name in config and not key.startswith(("--", "engine.")):
        return f"model.overrides.{name}"
    if name == "index_topk":
        raise BadInput(weights.NO_INDEXER.format(model=weights.title(profile.model)))
    if key == name and (hint := suggest(name, config, cutoff=0.85)):
        raise BadInput(f"{origin}: config.json has no '{key}'.{hint}")
    return f"engine.flags.{spelt(key.removeprefix('engine.flags.'))}"
