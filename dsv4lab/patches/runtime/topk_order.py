"""One fixed order for the indexer's selections, so that attention sums them alike every time."""

from __future__ import annotations

import torch

CHUNK = 1 << 22  # entries; a sort also allocates eight bytes of permutation for each


def settle(selections: torch.Tensor) -> None:
    """Sort each row in place, downwards, which leaves the unused -1 slots at its end."""
    for rows in selections.split(max(1, CHUNK // selections.shape[1])):
        rows.copy_(rows.sort(dim=1, descending=True).values)
