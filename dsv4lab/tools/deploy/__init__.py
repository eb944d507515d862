"""Writes a profile as a Docker Compose deployment, with Caddy in front of the engine."""

import ipaddress
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from string import Template

import yaml

from dsv4lab import workspace
from dsv4lab.base import files, overlay
from dsv4lab.base.files import Json
from dsv4lab.client import form
from dsv4lab.errors import BadInput
from dsv4lab.patches import status
from dsv4lab.profile import Profile, secret_flags, value
from dsv4lab.server import engines, offload, patching, weights

HOME = "/opt/dsv4lab"
CRASH_DUMPS = "/var/crash/vllm"
PORT = 8000
READY_PORT = 8001  # answers 200 only while the server is healthy and warm
WIDEST_PREFIX = {4: 8, 6: 7}  # those of the largest private ranges
LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
FILES = Path(__file__).with_name("deploy_files")
DOLLAR = re.compile(rf"\$(?!\{{{secret_flags.PREFIX})")  # Compose fills in only a flag's secret
START_UP = ("entrypoint.sh", "clear_offload.py", "readiness.py", "readiness.json")
WRITTEN = {"aiter-cache": "/root/.aiter", "crash-dumps": CRASH_DUMPS}
VERSION_NOT_KNOWN = (
    "ANSWERS MAY BE WRONG: the image's vLLM version is not known, and so neither are its defects. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)


@dataclass
class Stack:
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    defects: list[str] = field(default_factory=list)  # known to change its answers
    doubts: list[str] = field(default_factory=list)  # warnings that its answers may be wrong


def _mount(source: object, target: str, read_only: bool = True) -> Json:
    """A bind mount whose source must exist. Docker would otherwise make an empty folder."""
    bind = {"read_only": read_only, "bind": {"create_host_path": False}}
    return {"type": "bind", "source": str(source), "target": target, **bind}


def _patches(profile: Profile, stack: Stack) -> tuple[dict[str, bytes], dict[str, str]]:
    """The files to mount, and the variables that name some of them."""
    image, found = patching.in_image(profile), patching.installed(profile)
    settings = profile.patches
    same = found and image and found.version.public == image.version.public
    if found and image and settings.vllm_dir and not same:
        raise BadInput(
            f"patches.vllm_dir holds vLLM {found.version}, and the image has {image.version}."
        )
    planned = patching.plan(profile) if same or settings.vllm_dir else None
    if image and not planned:  # this machine's own vLLM is not the image's
        planned = patching.survey_of(image, settings, None, profile.engine)
    if not planned and (settings.pack or settings.files or settings.gemm_tables):
        raise BadInput("The image's vLLM version is not known. State it with patches.pack_version.")
    if planned:
        stack.defects += [defect.sentence for defect in status.known_defects(planned)]
        stack.doubts += [] if planned.gpu else [status.GPU_NOT_KNOWN]
        stack.doubts += [doubt for doubt in status.in_doubt(planned) if doubt not in stack.doubts]
        stack.warnings += [*stack.doubts, *status.lesser_warnings(planned)]
    else:
        stack.doubts.append(VERSION_NOT_KNOWN)
        stack.warnings += [VERSION_NOT_KNOWN, status.UNSEEN]
    if settings.gemm_tables and "AITER_REBUILD" not in profile.engine.env:
        doubt = "Kernels that the image has built already do not know the rows of gemm_tables."
        stack.warnings.append(f"{doubt} If AITER lacks a kernel, set engine.env.AITER_REBUILD=1.")
    return (planned.files, planned.variables) if planned else ({}, {})


def _inference(profile: Profile, stack: Stack) -> Json:
    engine, folder = profile.engine, weights.location(profile.model)
    patched, tables = _patches(profile, stack)
    stack.files |= {f"patches/{path}": content for path, content in patched.items()}

    def placed(path: str) -> str:
        return f"{HOME if path.startswith('tuning/') else profile.stack.packages}/{path}"

    mounts = [_mount(f"./{name}", f"{HOME}/{name}") for name in START_UP]
    listed = overlay.listing(folder)
    model: dict[str, object] = {"/model": folder}
    if any(path.resolve() != folder.resolve() / name for name, path in listed.items()):
        # A link would dangle in the container, so each file is mounted on its own.
        model = {f"/model/{name}": path.resolve() for name, path in sorted(listed.items())}
    if profile.model.overrides:
        stack.files["config.json"] = weights.runtime_config(profile.model)
        model["/model/config.json"] = "./config.json"
    elif not weights.known_config(profile.model):
        stack.warnings.append(f"The weights are not in {folder} yet. Notebook 02 downloads them.")
    mounts += [_mount(source, target) for target, source in model.items()]
    mounts += [_mount(f"./patches/{path}", placed(path)) for path in sorted(patched)]
    mounts += [_mount(f"./{name}", target, False) for name, target in WRITTEN.items()]
    variables = {name: placed(path) for name, path in tables.items()}
    variables |= {"HSA_COREDUMP_PATTERN": f"{CRASH_DUMPS}/gpucore.%p", "HF_HUB_OFFLINE": "1"}
    fixed: Json = files.data_beside(__file__, "deploy_files/inference.yaml")
    start_s = engine.start_timeout_s + engine.health_timeout_s
    fixed["healthcheck"]["start_period"] = f"{start_s:.0f}s"
    return fixed | {
        "image": profile.stack.image,
        "command": engines.argv(profile, None, "/model", "0.0.0.0", PORT),
        # A variable with no value is passed on from the shell, so the key is never written down.
        "environment": {**workspace.NO_TELEMETRY, **engine.env, **variables, "VLLM_API_KEY": None},
        "ports": [f"127.0.0.1:{engine.port or PORT}:{PORT}"],
        "volumes": mounts,
        "stop_grace_period": f"{engine.stop_timeout_s:.0f}s",
    }


def make(profile: Profile, domain: str | None = None, caddyfile: str | None = None) -> Stack:
    """The files of a deployment. Without a domain it has no proxy, and listens on loopback."""
    if not profile.stack.image:
        raise BadInput(f"The profile {profile.name} names no stack.image. mi300x has one.")
    checks = {
        "url": f"http://127.0.0.1:{PORT}",
        "listen": ["0.0.0.0", READY_PORT],
        "model": engines.served_name(profile),
        "timeout_s": profile.requests.timeout_s,
        "garbled": form.GARBLED,
        **{
            key: value(profile, f"gates.{key}")
            for key in ("questions", "max_tokens", "warmup_tokens")
        },
    }
    if not domain:  # the notebooks run the gates themselves, and time the first prefill
        checks |= {"questions": [], "warmup_tokens": 0}
    scripts = (FILES / "entrypoint.sh", Path(offload.__file__), FILES.parent / "readiness.py")
    texts = [*(path.read_text() for path in scripts), files.json_text(checks)]
    stack = Stack({name: text.encode() for name, text in zip(START_UP, texts, strict=True)})
    services = {"inference": _inference(profile, stack)}
    project = f"dsv4lab-{profile.name.lower().replace('.', '-')}"
    compose: Json = {"name": project, "services": services}
    if domain and caddyfile:
        port = site(domain)[1]
        stack.files["Caddyfile"] = caddyfile.encode()
        services["caddy"] = {
            "image": profile.stack.proxy_image,
            "ports": [f"0.0.0.0:{port}:{port}"],
            "volumes": [_mount("./Caddyfile", "/etc/caddy/Caddyfile"), "certificates:/data"],
            "depends_on": {"inference": {"condition": "service_healthy"}},
        }
        compose["volumes"] = {"certificates": {}}
        for service in services.values():
            service["restart"] = "unless-stopped"
    else:  # a project of its own, so that the workbench never takes over a deployed one
        compose["name"] += f"-port{profile.engine.port}"
    # Compose would take a single dollar sign for one of its own variables.
    literal = files.map_text(compose, lambda text: DOLLAR.sub("$$", text))
    stack.files["compose.yaml"] = yaml.safe_dump(literal, sort_keys=False).encode()
    stack.files["SHA256SUMS"] = files.checksums(sorted(stack.files.items()))
    return stack


def write(stack: Stack, out: Path) -> None:
    """Write the files to `out`, and remove the patches that only an earlier stack had."""
    files.require_ours(out, "clear_offload.py", "a stack")
    earlier = (out / "SHA256SUMS").read_text().splitlines() if (out / "SHA256SUMS").exists() else []
    for name in {line.partition("  ")[2] for line in earlier} - stack.files.keys():
        if name.startswith("patches/") and ".." not in name:
            (out / name).unlink(missing_ok=True)
    for name, content in stack.files.items():
        files.write(out / name, content)
    for name in WRITTEN:
        (out / name).mkdir(exist_ok=True)
    (out / "entrypoint.sh").chmod(0o755)


def launch_folder(profile: Profile) -> Path:
    return workspace.cache() / "stacks" / f"{profile.name}-{profile.engine.port}"


def compose_command(folder: Path) -> list[str]:
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    return [*program, "--file", str(folder / "compose.yaml")]


def site(domain: str) -> tuple[str, int]:
    """The host and port of a domain such as llm.example.org or https://llm.example.org:8443."""
    text = domain.strip().lower().removeprefix("https://").rstrip("/")
    match = re.fullmatch(rf"(?P<host>{LABEL}(\.{LABEL})*)(:(?P<port>\d{{1,5}}))?", text)
    if not match or not 0 < int(match["port"] or 443) < 65536:
        raise BadInput(f"{domain!r} is not a host name such as llm.example.org.")
    return match["host"], int(match["port"] or 443)


def _network(word: str, allow_everyone: bool) -> IPv4Network | IPv6Network:
    try:
        if "%" in word:  # a zone may hold any text
            raise ValueError(word)
        network = ipaddress.ip_network(word, strict=False)
    except ValueError:
        raise BadInput(f"{word!r} is not an address or a network such as 203.0.113.0/24.") from None
    wide = network.prefixlen < (16 if network.version == 4 else 32)
    if wide and ipaddress.ip_address(word.partition("/")[0]) != network[0] and not allow_everyone:
        raise BadInput(
            f"{word} means all of {network}. Write that, or pass --allow-everyone, if it is meant."
        )
    return network


def networks(allow: Sequence[str], allow_everyone: bool) -> list[str]:
    """The allowed networks, merged. A very wide one is refused without `allow_everyone`."""
    parsed = [_network(word, allow_everyone) for word in re.findall(r"[^\s,]+", " ".join(allow))]
    if not parsed:
        raise BadInput("Name who may connect, such as --allow 203.0.113.0/24.")
    merged: list[IPv4Network | IPv6Network] = [
        *ipaddress.collapse_addresses(n for n in parsed if isinstance(n, IPv4Network)),
        *ipaddress.collapse_addresses(n for n in parsed if isinstance(n, IPv6Network)),
    ]
    every_v4 = IPv6Network("::ffff:0:0/96")
    for network in merged:
        mapped = network.version == 6 and network.overlaps(every_v4) and network.prefixlen < 104
        if (network.prefixlen < WIDEST_PREFIX[network.version] or mapped) and not allow_everyone:
            raise BadInput(
                f"{network} opens the server to all or much of the internet. Narrow it, "
                "or insist with --allow-everyone."
            )
    return [str(network) for network in merged]


def caddyfile(domain: str, allow: Sequence[str], allow_everyone: bool = False) -> str:
    """Caddy's settings: HTTPS and a few routes, for the allowed networks only."""
    host, port = site(domain)
    # safe_substitute leaves Caddy's own {$VARIABLES} as they are.
    return Template((FILES / "Caddyfile.template").read_text()).safe_substitute(
        domain=host if port == 443 else f"{host}:{port}",
        networks=" ".join(networks(allow, allow_everyone)),
        ready_port=READY_PORT,
    )
