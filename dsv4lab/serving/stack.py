"""A profile as a Docker Compose deployment."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dsv4lab import files, workspace
from dsv4lab.errors import BadInput
from dsv4lab.files import Json
from dsv4lab.patches import status
from dsv4lab.prepare import download, overlay, tree
from dsv4lab.profile import Profile
from dsv4lab.serving import arguments, offload, patching, proxy, readiness

HOME = "/opt/dsv4lab"
CRASH_DUMPS = "/var/crash/vllm"
PORT, READY_PORT = 8000, proxy.READY_PORT
START_UP = ("entrypoint.sh", "clear_offload.py", "readiness.py", "readiness.json")
WRITTEN = {"aiter-cache": "/root/.aiter", "crash-dumps": CRASH_DUMPS}
ENTRYPOINT = """\
#!/bin/sh
set -eu
python3 "$(dirname "$0")/clear_offload.py"
python3 "$(dirname "$0")/readiness.py" "$(dirname "$0")/readiness.json" &
exec vllm serve "$@"
"""


@dataclass
class Stack:
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def _mount(source: object, target: str, read_only: bool = True) -> Json:
    """A source that is missing is an error; Docker would otherwise make a folder in its place."""
    bind = {"read_only": read_only, "bind": {"create_host_path": False}}
    return {"type": "bind", "source": str(source), "target": target, **bind}


def _model_mounts(weights: Path) -> dict[str, object]:
    """By target. A link would lead nowhere in the container, so then each file is mounted."""
    listed = overlay.listing(weights)
    if all(path.resolve() == weights.resolve() / name for name, path in listed.items()):
        return {"/model": weights}
    return {f"/model/{name}": path.resolve() for name, path in sorted(listed.items())}


def _patches(profile: Profile, stack: Stack) -> tuple[dict[str, bytes], dict[str, str]]:
    """The files to mount, and the variables that name some of them."""
    image, found, settings = (
        patching.in_image(profile),
        patching.installed(profile),
        profile.patches,
    )
    same = found and image and found.version.public == image.version.public
    if found and image and settings.vllm_dir and not same:
        raise BadInput(
            f"patches.vllm_dir holds vLLM {found.version}, and the image has {image.version}."
        )
    planned = patching.plan(profile) if same or settings.vllm_dir else None
    if image and not planned:  # this machine's own vLLM is not the image's
        planned = patching.survey_of(image, settings, None, profile.engine)
    if not planned and settings.pack:
        raise BadInput("The image's vLLM version is not known. State it with patches.pack_version.")
    stack.warnings += status.warnings(planned) if planned else [status.UNSEEN]
    return (planned.files, planned.pack.variables) if planned else ({}, {})


def _inference(profile: Profile, stack: Stack) -> Json:
    engine, weights = profile.engine, download.location(profile.model)
    patched, tables = _patches(profile, stack)
    stack.files |= {f"patches/{path}": content for path, content in patched.items()}

    def placed(path: str) -> str:
        return f"{HOME if path.startswith('tuning/') else profile.stack.packages}/{path}"

    mounts = [_mount(f"./{name}", f"{HOME}/{name}") for name in START_UP]
    model = _model_mounts(weights)
    if profile.model.overrides:
        config = tree.overridden(profile.model, download.config(profile.model))
        stack.files["config.json"] = files.json_text(config).encode()
        model["/model/config.json"] = "./config.json"
    elif not download.known_config(profile.model):
        stack.warnings.append(f"The weights are not in {weights} yet. Notebook 02 downloads them.")
    mounts += [_mount(source, target) for target, source in model.items()]
    mounts += [_mount(f"./patches/{path}", placed(path)) for path in sorted(patched)]
    mounts += [_mount(f"./{name}", target, False) for name, target in WRITTEN.items()]
    variables = {name: placed(path) for name, path in tables.items()}
    variables |= {"HSA_COREDUMP_PATTERN": f"{CRASH_DUMPS}/gpucore.%p", "HF_HUB_OFFLINE": "1"}
    address = ["--host", "0.0.0.0", "--port", str(PORT)]
    health = (
        "import urllib.request as r; "
        f"r.build_opener(r.ProxyHandler({{}})).open('http://127.0.0.1:{READY_PORT}/')"
    )
    return {
        "image": profile.stack.image,
        "entrypoint": ["/bin/sh", f"{HOME}/entrypoint.sh"],
        "command": [
            "/model",
            "--served-model-name",
            arguments.served_name(profile),
            *address,
            *arguments.flag_words(engine.flags),
        ],
        # A variable with no value is passed on from the shell, so the key is never written down.
        "environment": {**workspace.NO_TELEMETRY, **engine.env, **variables, "VLLM_API_KEY": None},
        "ports": [f"127.0.0.1:{engine.port or PORT}:{PORT}"],
        "volumes": mounts,
        "devices": ["/dev/kfd", "/dev/dri"],
        "ipc": "host",
        "init": True,
        "cap_add": ["SYS_PTRACE", "IPC_LOCK"],
        "security_opt": ["seccomp=unconfined"],
        "ulimits": {"memlock": -1},
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health],
            "interval": "10s",
            "start_period": f"{engine.start_timeout_s + engine.health_timeout_s:.0f}s",
        },
        "stop_grace_period": f"{engine.stop_timeout_s:.0f}s",
    }


def _literal(value: Any) -> Any:
    """Compose would take a dollar sign for one of its own variables."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def make(profile: Profile, domain: str | None = None, caddyfile: str | None = None) -> Stack:
    """Without a domain there is no proxy, and the server is reached on loopback alone."""
    if not profile.stack.image:
        raise BadInput(f"The profile {profile.name} names no stack.image. mi300x has one.")
    checks = {
        "url": f"http://127.0.0.1:{PORT}",
        "listen": ["0.0.0.0", READY_PORT],
        "model": arguments.served_name(profile),
        "timeout_s": profile.requests.timeout_s,
        **profile.gates.model_dump(include={"questions", "max_tokens", "warmup_tokens"}),
    }
    if not domain:  # the notebooks run the gates themselves, and time the first prefill
        checks |= {"questions": [], "warmup_tokens": 0}
    scripts = [Path(module.__file__ or "").read_text() for module in (offload, readiness)]
    texts = [ENTRYPOINT, *scripts, files.json_text(checks)]
    stack = Stack({name: text.encode() for name, text in zip(START_UP, texts, strict=True)})
    services = {"inference": _inference(profile, stack)}
    compose: Json = {
        "name": f"dsv4lab-{profile.name.lower().replace('.', '-')}",
        "services": services,
    }
    if domain and caddyfile:
        port = proxy.site(domain)[1]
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
    stack.files["compose.yaml"] = yaml.safe_dump(_literal(compose), sort_keys=False).encode()
    stack.files["SHA256SUMS"] = files.checksums(sorted(stack.files.items()))
    return stack


def write(stack: Stack, out: Path) -> None:
    ours = (out / "clear_offload.py").is_file()
    if not ours and (out.is_file() or any(out.glob("[!.]*"))):
        raise BadInput(f"{out} holds something other than a stack. Choose an empty folder.")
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
