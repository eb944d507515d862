"""Stands in for AMD's management library, and reports one gfx942 GPU."""

from collections.abc import Callable


class AmdSmiException(Exception):
    pass


class AmdSmiMemoryType:
    VRAM = 0


def amdsmi_get_processor_handles() -> list[int]:
    return [0]


def amdsmi_get_gpu_asic_info(handle: int) -> dict[str, str]:
    return {"target_graphics_version": "gfx942", "device_id": "0x74a1", "market_name": "emulated"}


def amdsmi_get_gpu_memory_total(handle: int, kind: int) -> int:
    return 80 << 30


def __getattr__(name: str) -> Callable[..., None]:
    if name.startswith("amdsmi_"):
        return lambda *arguments: None
    raise AttributeError(name)
