"""This machine's processor, memory and disks."""

import os
import platform
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from dsv4lab.conclusion import bytes_label
from dsv4lab.server.machine.gpus import Gpu

NETWORK_KINDS = re.compile(r"nfs\d?|cifs|smb\d?|lustre|ceph|gpfs|.*(alinas|aliyun|ossfs|s3fs).*")
BOUNDLESS_BYTES = 500e12  # no local disk is this large; DSW's volume reports 1.0 PB
LARGE_BYTES = 10e9


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def hardware(cards: Iterable[Gpu], cores: int, processor: str, emulated: str | None) -> str:
    """What computes the model, such as "1 x MI300X". A run is tied to these words."""
    counts = Counter(card.name or card.architecture or "GPU" for card in cards)
    real = ", ".join(f"{count} x {name}" for name, count in counts.items())
    real = real or f"{cores} CPU cores ({processor})"
    return f"{real} with an emulated {emulated}" if emulated else real


def ram_bytes() -> tuple[int, int]:
    """Total and available RAM. In a container the control group's limit is the real total."""
    memory = psutil.virtual_memory()
    total = memory.total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and limit.read_text().strip().isdigit():
            total = min(total, int(limit.read_text()))
    return total, min(memory.available, total)


def free_bytes(path: Path) -> int:
    """The free space where `path` is, or would be made."""
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(nearest).free


def network_volume(path: Path, size_bytes: int) -> str | None:
    """A warning if large files are to go on a network volume, whose free space means little."""
    if size_bytes < LARGE_BYTES:
        return None
    path = path.resolve()
    if not (NETWORK_KINDS.fullmatch(_file_system(path)) or free_bytes(path) > BOUNDLESS_BYTES):
        return None
    return (
        f"{path} is on a network volume, and is to hold {bytes_label(size_bytes)}. Such a volume "
        "can have a quota far below the free space that it reports: on DSW it is 100 GB, and an "
        "instance has crashed on passing it. Loading is slower too. Use the local disk."
    )


def _file_system(path: Path) -> str:
    """The type of the deepest mount that holds the path. Of two in one place, the later counts."""
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return mounts[-1].fstype if mounts else ""
