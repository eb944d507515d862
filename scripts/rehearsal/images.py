"""The Triton and triton_kernels of each ROCm image of vLLM, and the nearest on the package index.

The images' versions are from docker/Dockerfile.rocm_base and
cmake/external_projects/triton_kernels.cmake in vLLM's source releases.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

# Triton publishes no package of triton_kernels. This release of vLLM has 3.6.0 in its wheel, and
# no release has 3.8, so 3.6.0 serves for every image.
KERNELS_FROM_VLLM = "0.20.1"


@dataclass(frozen=True)
class Image:
    since: tuple[int, int]  # the first release of vLLM that has these
    triton: str
    triton_kernels: str
    triton_wheel: str  # the upstream release that stands for AMD's fork


IMAGES = (
    Image((0, 0), triton="3.6", triton_kernels="3.6", triton_wheel="3.6.0"),
    Image((0, 28), triton="3.7", triton_kernels="3.6", triton_wheel="3.7.1"),
    Image((0, 31), triton="3.8", triton_kernels="3.8", triton_wheel="3.8.0"),
)


def of(vllm: Version) -> Image:
    return [image for image in IMAGES if vllm.release >= image.since][-1]


def kernels_version(package: Path) -> str:
    """The version of a triton_kernels package, told from its modules, since it names none."""
    if not (package / "matmul_ogs.py").is_file():
        return "3.8"
    if (package / "routing.py").is_file():
        return "3.5"
    return "3.6"
