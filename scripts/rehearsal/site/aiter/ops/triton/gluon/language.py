"""The two ways in which a Gluon kernel reads memory, in torch. Neither waits for the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

int64 = torch.int64
BUFFER_BYTES = 1 << 31  # as far as a buffer load reaches from its pointer


@dataclass
class Pointer:
    """Places in memory, counted in elements. To keep the work small, a load reads a whole row."""

    rows: Tensor  # row n starts at element n, so the rows overlap
    offsets: Tensor | int = 0

    def __add__(self, offsets: Tensor) -> Pointer:
        return Pointer(self.rows, self.offsets + offsets)


def pointer(matrix: Tensor) -> Pointer:
    """The address of a matrix's first element. What lies between its rows can be read too."""
    count, width = matrix.shape
    starts = (count - 1) * matrix.stride(0) + 1
    return Pointer(matrix.as_strided((starts, width), (1, 1)))


def load(address: Pointer) -> Tensor:
    return address.rows[address.offsets]


def buffer_load(ptr: Pointer, offsets: Tensor) -> Tensor:
    """A load with 32-bit offsets. Like the GPU, it gives zeros for what is out of its reach."""
    last = min(BUFFER_BYTES // ptr.rows.element_size(), len(ptr.rows)) - 1
    reached = offsets.clamp(0, last)
    return load(ptr + reached).masked_fill_((reached != offsets)[..., None], 0)
