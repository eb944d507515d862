"""Train the miniature DeepSeek-V4: one backbone, then a sound and a weak indexer.

    PYTHONPATH=. python scripts/mini/train.py dsv4lab/miniature

It needs a GPU, torch and transformers 5.17 to 5.19, whose attention modules it calls directly.
With --keep-backbone it retrains the indexers only.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import data
import forward as fast
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = (256, 1024, 4224)  # the last leaves room for an answer after 4,096 tokens
TOKENS_PER_STEP = 8 * 4224
INDEXERS = ("sound", "weak")
OWN_TOPK = 16
SPARSE_LAYER = 2
TABLE_LENGTHS = (512, 1024, 2048, 4096)
TABLE_TOPKS = (2, 8, 16, 32, 64, 128, 256, 512, 1024)


def configure(vocabulary: int, index_head_dim: int) -> DeepseekV4Config:
    return DeepseekV4Config(
        vocab_size=vocabulary,
        hidden_size=128,
        num_hidden_layers=4,
        layer_types=[
            "sliding_attention",
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        mlp_layer_types=["hash_moe", "moe", "moe", "moe"],
        num_attention_heads=4,
        head_dim=64,
        partial_rotary_factor=0.25,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=64,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        hc_sinkhorn_iters=4,
        index_n_heads=4,
        index_head_dim=index_head_dim,
        index_topk=OWN_TOPK,
        max_position_embeddings=8192,
        num_nextn_predict_layers=0,
        initializer_range=0.04,
        bos_token_id=data.BOS,
        eos_token_id=data.EOS,
        pad_token_id=data.PAD,
    )


def compressor(model: nn.Module) -> nn.Module:
    return model.model.layers[SPARSE_LAYER].self_attn.compressor


def stream(batches: data.Batches) -> Iterator[list[Tensor]]:
    workers = min(max((os.cpu_count() or 1) - 2, 0), len(batches) // 10)
    for batch in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers):
        yield [tensor.to(DEVICE) for tensor in batch]


def curriculum(
    tokenizer: Tokenizer, steps: int, limit_s: float, seed: int
) -> Iterator[tuple[float, list[Tensor]]]:
    """Short sequences first, then all lengths, each batch with the share of training done.

    That share follows the clock when the steps would not fit into `limit_s`.
    """
    mixed = Random(seed).choices(LENGTHS, k=steps)
    done, started = 0, 0.0
    for phase, (until, lengths) in enumerate([(0.45, [256] * steps), (1.0, mixed)]):
        for batch in stream(data.Batches(tokenizer, lengths, TOKENS_PER_STEP, seed + 100 * phase)):
            if done <= 2:  # the first steps compile
                started = time.monotonic()
            progress = max(done / steps, (time.monotonic() - started) / limit_s)
            if progress >= until:
                break
            done += 1
            yield progress, batch


def train_backbone(model: nn.Module, batches: Iterator[tuple[float, list[Tensor]]]) -> None:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    started = time.monotonic()
    for step, (progress, (ids, rows, sources)) in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * min((step + 1) / 100, 1, 3 * (1.005 - progress))
        logits, sparse = fast.forward(model, ids)
        answer = fast.answer_loss(logits, ids, rows)
        language = functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=data.PAD
        )
        # Without this early push towards the source block, retrieval is seldom learnt at all.
        looked = fast.at_rows(sparse.attention, rows).mean(2)
        at_source = looked.gather(2, (sources.clamp(min=0) // 4)[..., None])[..., 0]
        guide = fast.mean_where(-(at_source + 1e-6).log(), sources >= 0)
        loss = answer + 0.2 * language + 0.2 * max(1 - progress / 0.3, 0) * guide
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 250 == 0:
            print(
                f"{time.monotonic() - started:4.0f} s, step {step}, length {ids.shape[1]}: "
                f"answer {answer:.4f}, language {language:.3f}, guide {guide:.3f}"
            )


def train_indexer(backbone: nn.Module, head_dim: int, batches: data.Batches) -> nn.Module:
    """Top-k passes no gradient, so the indexer learns to imitate the frozen attention."""
    torch.manual_seed(batches.seed)
    model = DeepseekV4ForCausalLM(configure(backbone.config.vocab_size, head_dim)).to(DEVICE)
    model.load_state_dict(backbone.state_dict(), strict=False)
    indexer = compressor(model).indexer
    scores: list[Tensor] = []
    hook = indexer.scorer.register_forward_hook(lambda *call: scores.append(call[-1]))
    optimizer = torch.optim.Adam(indexer.parameters(), lr=3e-3)
    for ids, rows, _ in stream(batches):
        with torch.no_grad():
            sparse = fast.forward(backbone, ids)[1]
        positions = torch.arange(ids.shape[1], device=DEVICE)
        indexer(sparse.hidden, sparse.query, positions[None], None, 0)
        mass = sparse.attention.sum(2)
        future = fast.unfinished(positions, mass.shape[-1], indexer.compress_rate)
        guess = scores.pop().masked_fill(future, fast.MASKED).log_softmax(-1)
        losses = -(mass / (mass.sum(-1, keepdim=True) + 1e-9) * guess).sum(-1)
        loss = fast.mean_where(losses, ids != data.PAD)
        loss = loss + fast.mean_where(fast.at_rows(losses, rows), rows >= 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    hook.remove()
    return model.eval()


@torch.no_grad()
def check_forward(backbone: nn.Module, model: nn.Module, tokenizer: Tokenizer) -> None:
    ids = data.Batches(tokenizer, [1024], TOKENS_PER_STEP, 0)[0][0].to(DEVICE)
    compressor(model).indexer.index_topk = 1024
    theirs = model(ids, use_cache=False).logits
    losses = [
        functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], ignore_index=data.PAD).item()
        for logits in (fast.forward(backbone, ids)[0], theirs)
    ]
    if not math.isclose(*losses, rel_tol=2e-3):
        raise SystemExit(f"the training pass and transformers disagree: losses {losses}")


@torch.no_grad()
def recall(
    model: nn.Module, tokenizer: Tokenizer, samples: int, depth: float | None
) -> dict[int, dict[int, float]]:
    """Exact match by index_topk and length, with transformers' own pass and held-out keys.

    Without a `depth`, each sample draws its own.
    """
    table: dict[int, dict[int, float]] = {}
    for length in TABLE_LENGTHS:
        batches = data.Batches(tokenizer, [length] * (samples // 8), 8 * length, 1, True, depth)
        for ids, rows, _ in stream(batches):
            for topk in TABLE_TOPKS:
                compressor(model).indexer.index_topk = topk
                guessed = fast.at_rows(model(ids, use_cache=False).logits, rows).argmax(-1)
                right = ((guessed == fast.at_rows(ids, rows + 1)) | (rows < 0)).all(1)
                row = table.setdefault(topk, {})
                row[length] = row.get(length, 0) + right.sum().item() / samples
    return table


def save(model: nn.Module, name: str, out: Path) -> None:
    """Write the backbone and this indexer as two shards, under their checkpoint names."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
        config = Path(folder, "config.json").read_text()
    shard_of = {key: "indexer" if ".indexer." in key else "backbone" for key in tensors}
    (out / name).mkdir(exist_ok=True)
    for shard, where in (("backbone", out), ("indexer", out / name)):
        part = {key: value for key, value in tensors.items() if shard_of[key] == shard}
        save_file(part, where / f"{shard}.safetensors", metadata={"format": "pt"})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: f"{shard}.safetensors" for key, shard in shard_of.items()},
    }
    write_json(out / name / "model.safetensors.index.json", index)
    (out / name / "config.json").write_text(config)


def save_tokenizer(tokenizer: Tokenizer, out: Path) -> None:
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text(data.CHAT_TEMPLATE)
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    write_json(out / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", **names})
    ids = {"bos_token_id": data.BOS, "eos_token_id": data.EOS, "pad_token_id": data.PAD}
    write_json(
        out / "generation_config.json",
        {**ids, "do_sample": False, "max_new_tokens": 16, "prefill_chunk_size": 256},
    )


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def load_backbone(out: Path) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        for file in (out / "backbone.safetensors", *(out / "sound").iterdir()):
            Path(folder, file.name).symlink_to(file.resolve())
        return DeepseekV4ForCausalLM.from_pretrained(folder).to(DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=5300)
    parser.add_argument("--limit-s", type=float, default=math.inf, help="for the backbone")
    parser.add_argument("--weak-steps", type=int, default=160)
    parser.add_argument("--samples", type=int, default=64, help="a cell of the recall table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-backbone", action="store_true")
    parser.add_argument("--indexers", nargs="+", choices=INDEXERS, default=INDEXERS)
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_float32_matmul_precision("high")
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)

    if args.keep_backbone:
        tokenizer = Tokenizer.from_file(str(args.out / "tokenizer.json"))
        backbone = load_backbone(args.out)
        compressor(backbone).indexer = fast.NoSelection()
    else:
        tokenizer = data.train_tokenizer()
        save_tokenizer(tokenizer, args.out)
        backbone = DeepseekV4ForCausalLM(configure(tokenizer.get_vocab_size(), 32))
        routes = backbone.model.layers[0].mlp.gate.tid2eid
        routes.copy_(torch.rand(len(routes), 4).topk(2).indices)
        compressor(backbone).indexer = fast.NoSelection()
        batches = curriculum(tokenizer, args.steps, args.limit_s, args.seed)
        train_backbone(backbone.to(DEVICE), batches)
        save(backbone, "sound", args.out)  # so that --keep-backbone can resume from here

    recipes = {"sound": (32, list(LENGTHS) * 200), "weak": (16, [256] * args.weak_steps)}
    table = args.out / "recall.json"
    results = json.loads(table.read_text()) if args.keep_backbone and table.exists() else {}
    for name in args.indexers:
        head_dim, lengths = recipes[name]
        batches = data.Batches(tokenizer, lengths, TOKENS_PER_STEP, args.seed + 1)
        model = train_indexer(backbone, head_dim, batches)
        save(model, name, args.out)
        check_forward(backbone, model, tokenizer)
        results[name] = recall(model, tokenizer, args.samples, 0.05)
        write_json(table, results)
        print(f"{name}, 5% depth", *results[name].items(), sep="\n")
        anywhere = recall(model, tokenizer, args.samples, None)
        print(f"{name}, any depth", *anywhere.items(), sep="\n")


if __name__ == "__main__":
    main()
