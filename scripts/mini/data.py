"""The miniature's tokenizer and training batches, from the workbench's own needle generator."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dsv4lab.client import prompts

VOCABULARY = 2048
SPECIAL = ["<bos>", "<eos>", "<pad>", "<user>", "<assistant>"]
BOS, EOS, PAD, USER, ASSISTANT = range(len(SPECIAL))
CHAT_TEMPLATE = (
    "<bos>{% for message in messages %}"
    "{% if message.role == 'assistant' %}<assistant>{{ message.content }}<eos>"
    "{% else %}<user>{{ message.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHORT_ANSWERS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of China?": "Beijing",
    "What is 17 x 23?": "391",
    "Count from 1 to 5.": "1 2 3 4 5",
}
ANSWER_TOKENS = 12
BYTES_PER_TOKEN = 5.0


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    rng = Random(0)
    texts = ["\n".join(needle_text(rng, 200, held_out=False)) for _ in range(3000)]
    texts += [f"{question}\n{answer}" for question, answer in SHORT_ANSWERS.items()] * 20
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def needle_text(
    rng: Random, tokens: int, *, held_out: bool, depth: float | None = None
) -> tuple[str, str]:
    """A prompt of about `tokens` tokens, and its key. A tenth of the numbers are held out."""
    while True:
        seed = rng.randrange(2**40)
        task = prompts.draw_task(
            "single", "en", "chat", seed=seed, tokens=tokens, depth=0, repeat=0
        )
        if (int(task.passkeys[0].split("_")[1]) % 97 < 10) == held_out:
            break
    text = prompts.generated_filler("en", seed)
    end = text.word_start(int(max(tokens - 36, 1) * BYTES_PER_TOKEN))
    if depth is None:
        depth = min(max(rng.uniform(-0.15, 1.05), 0), 1)
    split = text.word_start(int(end * depth))
    if 0 < depth < 1 and rng.random() < 0.7:
        split = min(text.sentence_start(split, 40), end)
    return prompts.render(task, text, split, end, rng), task.passkeys[0]


@dataclass
class Batches(torch.utils.data.Dataset):
    """Batch `i` has sequences of `lengths[i]` tokens, `tokens_per_batch` in all.

    Beside the ids it gives, for each answer token, the position that predicts it (`rows`) and the
    position it is copied from (`sources`); -1 stands for none.
    """

    tokenizer: Tokenizer
    lengths: list[int]
    tokens_per_batch: int
    seed: int
    held_out: bool = False
    depth: float | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        rng = Random(f"{self.seed} {index}")
        length = self.lengths[index]
        samples = [self.sample(rng, length) for _ in range(self.tokens_per_batch // length)]
        return tuple(torch.tensor(column) for column in zip(*samples, strict=True))

    def sample(self, rng: Random, length: int) -> tuple[list[int], list[int], list[int]]:
        room = length - ANSWER_TOKENS - 3
        if length <= 256 and not self.held_out and rng.random() < 0.04:
            prompt, answer = rng.choice(list(SHORT_ANSWERS.items()))
            encoded, sources = self.tokenizer.encode(prompt), []
        else:
            full = self.held_out or rng.random() < 0.5
            tokens = int(room * (rng.uniform(0.95, 1) if full else rng.uniform(0.25, 1)))
            while True:
                prompt, answer = needle_text(rng, tokens, held_out=self.held_out, depth=self.depth)
                encoded = self.tokenizer.encode(prompt)
                if len(encoded) <= room:
                    break
                tokens = tokens * room // len(encoded) - 4
            start = prompt.index(answer)
            first, last = (encoded.char_to_token(at) for at in (start, start + len(answer) - 1))
            sources = list(range(first + 2, last + 3))
        ids = [BOS, USER, *encoded.ids, ASSISTANT]
        reply = [*self.tokenizer.encode(answer).ids, EOS]
        rows = list(range(len(ids) - 1, len(ids) - 1 + len(reply)))
        return (
            padded(ids + reply, length, PAD),
            padded(rows, ANSWER_TOKENS, -1),
            padded(sources, ANSWER_TOKENS, -1),
        )


def padded(values: list[int], size: int, pad: int) -> list[int]:
    return values + [pad] * (size - len(values))
