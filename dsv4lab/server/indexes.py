"""Runs uv against the package indexes that this machine's uv or pip is configured with.

uv does not read pip's settings, and a machine behind a mirror often has only those. The set-up
script runs this file before anything is installed, so it uses the standard library alone.
"""

import configparser
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

UV_INDEX = re.compile(r"^\s*(index-url|\[\[index\]\]|index)\s*(=|$)", re.MULTILINE)
# uv's lines of progress. They are cut before anything that could be an address with a password.
STEP = re.compile(r" ?((?:Resolved|Download(?:ing|ed)|Prepared|Installed|Bytecode) [\w .()+-]*)")
PROGRESS_EVERY_S = 10


def _config_homes() -> list[Path]:
    """The folders of configuration files: the system's, and then the user's."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [*map(Path, system), Path(user)]


def pip_settings() -> dict[str, str]:
    """What `pip install` would use: its files in its own order, and then its variables."""
    *system, user = (home / "pip" / "pip.conf" for home in _config_homes())
    named = os.environ.get("PIP_CONFIG_FILE")
    paths = [*system, Path("/etc/pip.conf")]
    if not (named and Path(named).exists()):  # a file that is named replaces the user's own
        paths += [Path.home() / ".pip" / "pip.conf", user]
    paths.append(Path(sys.base_prefix, "pip.conf"))
    if named:
        paths.append(Path(named))
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([] if named == os.devnull else map(str, paths), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        # The error's own text quotes the line, which may hold a password.
        print(f"{getattr(error, 'source', 'pip.conf')} cannot be read whole.", file=sys.stderr)
    sections = [parser[name] for name in ("global", "install") if name in parser]
    pairs = [pair for section in sections for pair in section.items()]
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value.strip():
            pairs.append((name.removeprefix("PIP_"), value))
    return {key.lower().replace("_", "-"): value.strip() for key, value in pairs}


def _uv_has_an_index() -> bool:
    if any(os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX")):
        return True
    paths = [home / "uv" / "uv.toml" for home in (Path("/etc"), *_config_homes())]
    paths.append(Path(os.environ.get("UV_CONFIG_FILE", "")))
    return any(path.is_file() and UV_INDEX.search(path.read_text()) for path in paths)


def _attempts() -> list[dict[str, str]]:
    """The variables for uv, once for each index. pip, too, goes on when one is out of reach."""
    pip = pip_settings()
    shared = {}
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
    return [shared | {"UV_DEFAULT_INDEX": url} if url else shared for url in urls]


def _watched(argv: Sequence[str], env: dict[str, str]) -> str | None:
    """Run uv, and show how far it is. Returns its error, if it fails."""
    began = time.monotonic()
    printed_at = 0.0
    other_lines: list[str] = []
    step = "resolving"

    def read(lines: Iterable[str]) -> None:
        nonlocal step
        for line in lines:
            if found := STEP.match(line):
                step = found[1].strip()
                if step.startswith("Installed") and "--compile-bytecode" in argv:
                    step = "compiling the packages"
            elif not line.startswith((" + ", " - ", "Using ")):
                other_lines.append(line)

    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd="/", env=env, errors="replace", **pipes) as process:
        reader = threading.Thread(target=read, args=[process.stderr], daemon=True)
        reader.start()
        while reader.is_alive():
            reader.join(0.5)
            seconds = time.monotonic() - began
            if seconds > printed_at + PROGRESS_EVERY_S:
                print(f"  {seconds:4.0f} s  still installing: {step}", file=sys.stderr, flush=True)
                printed_at = seconds
    if process.returncode == 0:
        return None
    return "".join(other_lines).strip()[-1500:] or f"uv ended with status {process.returncode}"


def run(uv: str, arguments: Sequence[str]) -> str | None:
    """Run uv with each index in turn. Returns None on success, or else the first error."""
    problems = []
    for variables in _attempts():
        env = dict(os.environ)
        env |= {name: value for name, value in variables.items() if not env.get(name)}
        problem = _watched([uv, *arguments], env)
        if problem is None:
            return None
        problems.append(problem)
    return problems[0]


if __name__ == "__main__":
    sys.exit(run(sys.argv[1], sys.argv[2:]))
