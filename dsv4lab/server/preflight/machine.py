"""Checks of this machine's ports, disks, memory and GPUs."""

import psutil

from dsv4lab import workspace
from dsv4lab.base import processes
from dsv4lab.conclusion import bytes_label
from dsv4lab.profile import Profile
from dsv4lab.server import engines, environment, patching, registry, weights
from dsv4lab.server.offload import SHM, stale
from dsv4lab.server.preflight.engine import known_flags
from dsv4lab.server.preflight.problems import Problems, error, error_if, warning
from dsv4lab.tools.kv_plan import DEFAULT_GPU_SHARE, GIB

LEAST_DISK_BYTES, AMPLE_DISK_BYTES = 50 << 20, 2 << 30
LEAST_SHM_BYTES = 200 << 20  # for the message queues between workers


def _ours_is_up(profile: Profile) -> bool:
    """Whether a launch would reuse or replace a running server, whose memory is then free."""
    port = profile.engine.port
    return any(s.alive and (s.profile == profile.name or s.port == port) for s in registry.known())


def _port(profile: Profile) -> Problems:
    host, wanted = profile.engine.host, profile.engine.port
    if not processes.claim_port(host, None):
        yield error("port_in_use", f"engine.host {host} is not an address of this machine.")
        return
    ours = any(server.port == wanted for server in registry.known())
    if wanted and not ours and not processes.claim_port(host, wanted):
        pids = ", ".join(str(pid) for pid in processes.listeners(wanted) if pid)
        by = f" by process {pids}" if pids else ""
        yield error("port_in_use", f"Port {wanted} is taken{by}. Stop it, or set engine.port.")


def _disk(profile: Profile) -> Problems:
    folder = weights.location(profile.model)
    missing = (profile.model.size or 0) - weights.weight_bytes(profile.model)
    if missing > (free := environment.free_bytes(folder)):
        need = f"The download needs {bytes_label(missing)} more in {folder}"
        yield error("disk_full", f"{need}, and {bytes_label(free)} is free.")
    size = profile.model.size or weights.weight_bytes(profile.model)
    if message := environment.network_volume(folder, size):
        yield warning("disk_full", message)
    for place in (workspace.outputs(), workspace.cache()):
        if (free := environment.free_bytes(place)) < AMPLE_DISK_BYTES:
            message = f"Only {bytes_label(free)} of disk is free for {place}."
            yield error_if(free < LEAST_DISK_BYTES, "disk_full", message)


def _memory(profile: Profile) -> Problems:
    flags, ours = profile.engine.flags, _ours_is_up(profile)
    offload = int(flags.get("kv-offloading-size", 0) * GIB)
    needed = offload
    if profile.engine.install or flags.get("device") == "cpu":
        needed += weights.weight_bytes(profile.model) + flags.get("kv-cache-memory-bytes", 0)
    total, available = environment.ram_bytes()
    if needed > total or (needed > available and not ours):
        need = f"The launch needs {bytes_label(needed)} of RAM"
        message = f"{need}, and {bytes_label(available)} of {bytes_label(total)} is available."
        yield error_if(needed > total, "out_of_memory", message)
    shared = offload if flags.get("kv-offloading-backend", "native") == "native" else 0
    shm = psutil.disk_usage(str(SHM))
    room = shm.total if ours else shm.free + sum(p.stat().st_size for p in stale())
    if shared > room:
        need = f"kv-offloading-size needs {bytes_label(shared)} in /dev/shm"
        yield error("shm_exhausted", f"{need}, which has room for {bytes_label(room)}.")
    elif engines.gpus_wanted(profile.engine) > 1 and room < LEAST_SHM_BYTES:
        yield warning("shm_exhausted", f"/dev/shm has only {bytes_label(room)} for the workers.")


def _takes_what_is_free(profile: Profile) -> bool:
    """Whether vLLM may start on a busy GPU. It does with a cache that grows, if it has one."""
    installed, flag = patching.installed(profile), "enable-extensible-kv-cache"
    return bool(installed and profile.engine.flags.get(flag, flag in known_flags(installed)))


def _gpu(profile: Profile) -> Problems:
    python, flags = engines.find(profile.engine), profile.engine.flags
    torch = python and engines.describe(python).get("torch")
    for_a_gpu = engines.in_container(profile.engine) or (torch and not torch.endswith("+cpu"))
    if not engines.is_vllm(profile) or not for_a_gpu:
        return
    cards = environment.gpus_in_use() or engines.gpus(python)
    wanted = engines.gpus_wanted(profile.engine)
    indices = engines.visible(profile.engine, len(cards)) or list(range(len(cards)))
    if len(indices) < wanted:
        message = f"The flags ask for {wanted} GPUs, and {len(indices)} were found."
        on_ray = flags.get("distributed-executor-backend") == "ray"
        yield error_if(cards and not on_ray, "no_gpu", message)
    share = flags.get("gpu-memory-utilization", DEFAULT_GPU_SHARE)
    busy = {
        index: card.total_bytes - card.used_bytes
        for index, card in enumerate(cards)
        if card.total_bytes and card.used_bytes and card.used_bytes > (1 - share) * card.total_bytes
    }
    # The tools and the runtime may number the cards differently, so only "all busy" is certain.
    all_busy = len(busy) > len(cards) - wanted
    for index in indices[:wanted]:
        if index in busy and not _ours_is_up(profile):
            free = f"GPU {index} has {bytes_label(busy[index])} free"
            message = f"{free}, less than gpu-memory-utilization {share} asks for."
            cure = "Stop whatever holds it, often an earlier engine."
            certain = all_busy and not _takes_what_is_free(profile)
            yield error_if(certain, "gpu_memory_busy", f"{message} {cure}")


CHECKS = (_port, _disk, _memory, _gpu)
