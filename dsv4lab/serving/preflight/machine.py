"""Checks of this machine's port, disk, memory and GPUs."""

from __future__ import annotations

from collections.abc import Iterator

import psutil

from dsv4lab import workspace
from dsv4lab.conclusion import bytes_label
from dsv4lab.prepare import download, environment, gpus
from dsv4lab.profile import Profile
from dsv4lab.serving import engines, processes, registry
from dsv4lab.serving.offload import SHM, stale
from dsv4lab.serving.preflight.problem import Problem, error_if

LEAST_DISK_BYTES, AMPLE_DISK_BYTES = 50 << 20, 2 << 30
LEAST_SHM_BYTES = 200 << 20  # for the message queues between workers


def _ours_is_up(profile: Profile) -> bool:
    """A launch reuses or replaces it, so what it holds does not count as taken."""
    port = profile.engine.port
    return any(s.alive and (s.profile == profile.name or s.port == port) for s in registry.known())


def port(profile: Profile) -> Iterator[Problem]:
    host, wanted = profile.engine.host, profile.engine.port
    if not processes.claim_port(host, None):
        yield Problem(
            "error", "port_in_use", f"engine.host {host} is not an address of this machine."
        )
        return
    ours = any(server.port == wanted for server in registry.known())
    if wanted and not ours and not processes.claim_port(host, wanted):
        pids = ", ".join(str(pid) for pid in processes.listeners(wanted) if pid)
        by = f" by process {pids}" * bool(pids)
        yield Problem(
            "error", "port_in_use", f"Port {wanted} is taken{by}. Stop it, or set engine.port."
        )


def disk(profile: Profile) -> Iterator[Problem]:
    folder = download.location(profile.model)
    missing = (profile.model.size or 0) - download.weight_bytes(profile.model)
    if missing > (free := environment.free_bytes(folder)):
        yield Problem(
            "error",
            "disk_full",
            f"The download needs {bytes_label(missing)} more in {folder}, "
            f"and {bytes_label(free)} is free.",
        )
    size = profile.model.size or download.weight_bytes(profile.model)
    if warning := environment.network_volume(folder, size):
        yield Problem("warning", "disk_full", warning)
    for place in (workspace.outputs(), workspace.cache()):
        if (free := environment.free_bytes(place)) < AMPLE_DISK_BYTES:
            yield error_if(
                free < LEAST_DISK_BYTES,
                "disk_full",
                f"Only {bytes_label(free)} of disk is free for {place}.",
            )


def memory(profile: Profile) -> Iterator[Problem]:
    flags, ours = profile.engine.flags, _ours_is_up(profile)
    offload = int(flags.get("kv-offloading-size", 0) * (1 << 30))
    needed = offload
    if profile.engine.install or flags.get("device") == "cpu":
        needed += download.weight_bytes(profile.model) + flags.get("kv-cache-memory-bytes", 0)
    total, available = environment.ram_bytes()
    if needed > total or (needed > available and not ours):
        message = (
            f"The launch needs {bytes_label(needed)} of RAM, "
            f"and {bytes_label(available)} of {bytes_label(total)} is available."
        )
        yield error_if(needed > total, "out_of_memory", message)
    shared = offload if flags.get("kv-offloading-backend", "native") == "native" else 0
    shm = psutil.disk_usage(str(SHM))
    room = shm.total if ours else shm.free + sum(p.stat().st_size for p in stale())
    if shared > room:
        yield Problem(
            "error",
            "shm_exhausted",
            f"kv-offloading-size needs {bytes_label(shared)} in /dev/shm, "
            f"which has room for {bytes_label(room)}.",
        )
    elif engines.gpus_wanted(profile.engine) > 1 and room < LEAST_SHM_BYTES:
        yield Problem(
            "warning", "shm_exhausted", f"/dev/shm has only {bytes_label(room)} for the workers."
        )


def gpu(profile: Profile) -> Iterator[Problem]:
    python, flags = engines.find(profile.engine), profile.engine.flags
    torch = python and engines.describe(python).get("torch")
    for_a_gpu = profile.engine.launcher == "compose" or (torch and not torch.endswith("+cpu"))
    if profile.engine.kind != "vllm" or not for_a_gpu:
        return
    cards, wanted = gpus.in_use() or engines.gpus(python), engines.gpus_wanted(profile.engine)
    indices = engines.visible(profile.engine, len(cards)) or list(range(len(cards)))
    if len(indices) < wanted:
        message = f"The flags ask for {wanted} GPUs, and {len(indices)} were found."
        yield error_if(
            cards and flags.get("distributed-executor-backend") != "ray", "no_gpu", message
        )
    share = flags.get("gpu-memory-utilization", 0.9)
    busy = {
        index: card.total_bytes - card.used_bytes
        for index, card in enumerate(cards)
        if card.total_bytes and card.used_bytes and card.used_bytes > (1 - share) * card.total_bytes
    }
    for index in (
        index for index in indices[:wanted] if index in busy and not _ours_is_up(profile)
    ):
        # The tools and the runtime may number the cards differently, so only "all busy" is certain.
        yield error_if(
            len(busy) > len(cards) - wanted,
            "gpu_memory_busy",
            f"GPU {index} has {bytes_label(busy[index])} free, "
            f"less than gpu-memory-utilization {share} "
            "asks for. Stop whatever holds it, often an earlier engine.",
        )
