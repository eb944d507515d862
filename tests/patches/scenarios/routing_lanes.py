"""The kernel that sorts tokens by expert, with 6 of 256 experts for each token."""

import torch
from lifting import DEVICE, lift

EXPERTS, CHOSEN, BLOCK = 256, 6, 32
TOKENS = 4099 if DEVICE == "cuda" else 45


def kernel(version="0.26.0"):
    helper = lift("0.20.1", "third_party/triton_kernels/tensor_details/bitmatrix.py", "_keyed_add")
    file = "model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py"
    return lift(version, file, "_stage2_pow2", _keyed_add=helper._keyed_add)._stage2_pow2


def route(programs):
    torch.manual_seed(0)
    chosen = torch.rand(TOKENS, EXPERTS).topk(CHOSEN).indices
    blocks = chosen.split(BLOCK)
    counts = torch.stack([block.flatten().bincount(minlength=EXPERTS) for block in blocks])
    earlier_blocks = (counts.cumsum(0) - counts).to(DEVICE, torch.int32)
    earlier_experts = (counts.sum(0).cumsum(0) - counts.sum(0)).to(DEVICE, torch.int32)
    by_expert, places = torch.full((2, chosen.numel()), -1, dtype=torch.int32, device=DEVICE)
    kernel()[(programs or len(blocks),)](
        *(by_expert, places, chosen.to(DEVICE, torch.int16), TOKENS),
        *(earlier_blocks, EXPERTS, 1, earlier_experts, CHOSEN, BLOCK, 256),
    )
    return chosen.flatten(), by_expert.cpu(), places.cpu()


def scenario_a_program_writes_only_its_own_block():
    _, _, places = route(programs=1)
    written = int((places >= 0).sum())
    assert written == BLOCK * CHOSEN, f"wrote {written} slots"


def scenario_routing_is_a_stable_sort():
    chosen, by_expert, places = route(programs=None)
    assert by_expert.tolist() == chosen.argsort(stable=True).tolist()
    assert places.tolist() == by_expert.argsort().tolist()
