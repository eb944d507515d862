"""What an engine's flags ask for, however they are spelled."""

from __future__ import annotations

import json

from dsv4lab.files import Json


def speculation(flags: Json) -> Json:
    """The speculative config, given as a mapping, as JSON, or in dotted flags."""
    whole = flags.get("speculative-config")
    if isinstance(whole, str):
        try:
            whole = json.loads(whole)
        except ValueError:  # vLLM refuses to start, and says why
            whole = None
    config = dict(whole) if isinstance(whole, dict) else {}
    for name, value in flags.items():
        if name.startswith("speculative-config."):
            config[name.partition(".")[2]] = value
    return {name.replace("-", "_"): value for name, value in config.items()}


def offloads_kv(flags: Json) -> bool:
    connectors = [value for name, value in flags.items() if name.startswith("kv-transfer-config")]
    return bool(flags.get("kv-offloading-size")) or "OffloadingConnector" in str(connectors)
