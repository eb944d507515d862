"""Runs uv against the package indexes that this machine's uv or pip is configured with.

uv does not read pip's settings, and a machine behind a mirror often has only those. The set-up
script runs this file before anything is installed, so it uses the standard library alone.
"""

import configparser
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

UV_INDEX = re.compile(r"^\s*(index-url|\[\[index\]\]|index)\s*(=|$)", re.MULTILINE)


def _config_homes() -> list[Path]:
    """The folders of configuration files: the system's, and then the user's."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [*map(Path, system), Path(user)]


def pip_settings() -> dict[str, str]:
    """What `pip install` would use: its files in its own order, and then its variables."""
    *system, user = (home / "pip" / "pip.conf" for home in _config_homes())
    named = os.environ.get("PIP_CONFIG_FILE")
    own = [] if named and Path(named).exists() else [Path.home() / ".pip" / "pip.conf", user]
    paths = [*system, Path("/etc/pip.conf"), *own, Path(sys.base_prefix, "pip.conf"), named or ""]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([] if named == os.devnull else map(str, paths), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        # The error's own text quotes the line, which may hold a password.
        print(f"{getattr(error, 'source', 'pip.conf')} cannot be read whole.", file=sys.stderr)
    sections = [parser[name] for name in ("global", "install") if name in parser]
    pairs = [pair for section in sections for pair in section.items()]
    pairs += [(k[4:], v) for k, v in os.environ.items() if k.startswith("PIP_") and v.strip()]
    return {key.lower().replace("_", "-"): value.strip() for key, value in pairs}


def _uv_has_an_index() -> bool:
    if any(os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX")):
        return True
    paths = [home / "uv" / "uv.toml" for home in (Path("/etc"), *_config_homes())]
    paths.append(Path(os.environ.get("UV_CONFIG_FILE", "")))
    return any(path.is_file() and UV_INDEX.search(path.read_text()) for path in paths)


def _attempts() -> list[dict[str, str]]:
    """The variables for uv, once for each index. pip, too, goes on when one is out of reach."""
    pip, shared = pip_settings(), {}
    for setting, variable, separator in (
        ("find-links", "UV_FIND_LINKS", ","),
        ("trusted-host", "UV_INSECURE_HOST", " "),
        ("cert", "SSL_CERT_FILE", " "),
        ("proxy", "ALL_PROXY", " "),
    ):
        if words := pip.get(setting, "").split():
            shared[variable] = separator.join(words)
    if _uv_has_an_index():
        return [shared]
    urls = [pip.get("index-url"), *pip.get("extra-index-url", "").split()]
    return [shared | ({"UV_DEFAULT_INDEX": url} if url else {}) for url in urls]


def run(uv: str, arguments: Sequence[str]) -> str | None:
    """Run uv with each index in turn. Returns None on success, or else the first error."""
    argv, problems = [uv, "--quiet", *arguments], []
    for variables in _attempts():
        env = variables | {k: v for k, v in os.environ.items() if v or k not in variables}
        done = subprocess.run(argv, capture_output=True, text=True, cwd="/", env=env)
        if done.returncode == 0:
            return None
        problems.append(done.stderr.strip()[-1500:] or f"uv ended with status {done.returncode}")
    return problems[0]


if __name__ == "__main__":
    sys.exit(run(sys.argv[1], sys.argv[2:]))
