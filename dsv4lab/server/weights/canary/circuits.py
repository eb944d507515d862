"""Small circuits, wired beside the miniature, that each depend on one detail of DeepSeek-V4.

The miniature never drives an expert into its clamp, so its answers are the same with no clamp at
all. So the canary has three more neurons in each expert, which only the token <routed clamp>
feeds, and which feeds them far beyond the limit. What they give becomes the logit of the token
<gauge>. Without the clamp, that logit is 3.5 times as large.

The circuits have the last 128 channels of the hidden state, of both low ranks and of each expert
to themselves, and rotary pairs that the miniature does not use. So neither disturbs the other.
Each probe token has one channel, and predicts itself. Most weights are powers of two, which FP8
and FP4 store exactly.
"""

import math
from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from dsv4lab.base.files import Json

RESERVED = 128  # one block of FP8 weights, so a circuit never changes the miniature's rounding
EMBEDDING = 64.0  # a probe token's own channel. A circuit adds a few units to the gauge's
OWN_LOGIT = 16.0  # for a hidden state that is all in a probe token's channel
GAUGE_LOGIT = 32.0  # and for one that is all in the gauge's
GAUGE = "<gauge>"
WINDOW = "layers.0"  # it has only the sliding window
SPARSE = "layers.2"  # it compresses by 4, and has the indexer
HEAVY = "layers.3"  # it compresses by 128
STILL_PAIRS = (31, 30)  # in a prompt, these rotary pairs hardly turn
EVERY = slice(None)


class Circuits:
    """The circuits' weights, as entries to write into the widened tensors."""

    def __init__(self, config: Json, tokens: list[str]) -> None:
        self.config = config
        self.tokens = tokens
        self.entries: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        self._embed()
        self._clamp(f"{HEAVY}.ffn.experts", "<routed clamp>")
        self._clamp(f"{HEAVY}.ffn.shared_experts", "<shared clamp>")
        self._sink(WINDOW, "<window sink>")
        self._sink(SPARSE, "<compressed sink>")
        self._rotation(WINDOW, "<window rope>", pair=30, gain=4096)
        self._rotation(HEAVY, "<compressed rope>", pair=23, gain=16384)
        self._rotation(WINDOW, "<causal>", pair=1, gain=16)
        self._selection(SPARSE, "<indexer>")

    def wire(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """A tensor with the circuits' entries written into it."""
        wired = values.copy() if name in self.entries else values
        for place, value in self.entries.get(name, ()):
            wired[place] = value
        return wired

    def channel(self, token: str) -> int:
        """A token's channel in the hidden state and the queries' low rank, counted from the end."""
        return self.tokens.index(token) - RESERVED

    def row(self, token: str) -> int:
        """A token's id, counted from the end."""
        return self.tokens.index(token) - len(self.tokens)

    def _set(self, name: str, place: Any, value: float) -> None:
        self.entries[name].append((place, value))

    def _rotary_channel(self, pair: int, width: str = "head_dim") -> int:
        return int(self.config[width] - self.config["qk_rope_head_dim"] + 2 * pair)

    def _embed(self) -> None:
        """After any norm, a probe token is 1 in its own channel."""
        unit = 1 / math.sqrt(self.config["hidden_size"])
        reserved = slice(-RESERVED, None)
        self._set("norm.weight", reserved, unit)
        for layer in (WINDOW, SPARSE, HEAVY):
            self._set(f"{layer}.attn_norm.weight", reserved, unit)
            self._set(f"{layer}.ffn_norm.weight", reserved, unit)
        for token in self.tokens:
            place = self.row(token), self.channel(token)
            self._set("embed.weight", self.row(token), 0)
            self._set("embed.weight", place, EMBEDDING)
            self._set("head.weight", place, GAUGE_LOGIT if token == GAUGE else OWN_LOGIT)

    def _clamp(self, expert: str, token: str) -> None:
        """One neuron for each bound: the gate's upper one, and both of the up projection's."""
        neurons = ((48, 4, 1), (4, 32, 1), (4, -32, -1))
        for neuron, (gate, up, sign) in enumerate(neurons, -RESERVED):
            self._set(f"{expert}.w1.weight", (neuron, self.channel(token)), gate)
            self._set(f"{expert}.w3.weight", (neuron, self.channel(token)), up)
            self._set(f"{expert}.w2.weight", (self.channel(GAUGE), neuron), sign / 32)

    def _sink(self, layer: str, token: str) -> None:
        """Every key scores -3, so eight of them weigh about as much as the sink."""
        channel = self._rotary_channel(STILL_PAIRS[0])
        self._window_entry(layer, token, channel, size=3)
        if layer == SPARSE:
            self._compressed_entry(f"{layer}.attn.compressor", "head_dim", token, channel, size=3)
        self._query(layer, token)
        heads = slice(channel, None, self.config["head_dim"])
        self._set(f"{layer}.attn.wq_b.weight", (heads, self.channel(token)), -1)
        self._read(layer, channel, gain=4)

    def _rotation(self, layer: str, token: str, pair: int, gain: float) -> None:
        """With no query, attention averages the values. Each has turned by its distance.

        So the pair's second channel holds minus the mean of sin(distance x speed). YaRN changes a
        slow pair's speed. A token that lies ahead has a negative distance.
        """
        channel = self._rotary_channel(pair)
        self._window_entry(layer, token, channel, size=1)
        self._read(layer, channel + 1, gain=-gain)

    def _selection(self, layer: str, token: str) -> None:
        """The gauge counts the strong entries among those that the indexer has selected.

        A strong key is 8 and scores 8. A weak key is 1 and scores 2. Both have the same FP8 bytes,
        so with their scales lost or mixed up the weak one wins.
        """
        indexer = f"{layer}.attn.indexer"
        self._query(layer, token)
        self._set(f"{indexer}.weights_proj.weight", (EVERY, self.channel(token)), 1)
        keys = (("<strong key>", 8, 1), ("<weak key>", 1, 2))
        for pair, (kind, size, query) in zip(STILL_PAIRS, keys, strict=True):
            channel = self._rotary_channel(pair, "index_head_dim")
            self._compressed_entry(f"{indexer}.compressor", "index_head_dim", kind, channel, size)
            heads = slice(channel, None, self.config["index_head_dim"])
            self._set(f"{indexer}.wq_b.weight", (heads, self.channel(token)), query)
        value = self._rotary_channel(STILL_PAIRS[1])
        self._compressed_entry(f"{layer}.attn.compressor", "head_dim", "<strong key>", value, 1)
        self._read(layer, value, gain=8)

    def _query(self, layer: str, token: str) -> None:
        """The token is 1 in its own channel of the queries' low rank."""
        channel = self.channel(token)
        self._set(f"{layer}.attn.wq_a.weight", (channel, channel), 1)
        self._set(f"{layer}.attn.q_norm.weight", channel, 1 / math.sqrt(self.config["q_lora_rank"]))

    def _window_entry(self, layer: str, token: str, channel: int, size: float) -> None:
        """The token's key, which is also its value, is `size` in one channel."""
        weight = size / math.sqrt(self.config["head_dim"])
        self._set(f"{layer}.attn.wkv.weight", (channel, self.channel(token)), 1)
        self._set(f"{layer}.attn.kv_norm.weight", channel, weight)

    def _compressed_entry(self, at: str, width: str, token: str, channel: int, size: float) -> None:
        """The same for four such tokens. The compressor's first half is for the four before."""
        dim = self.config[width]
        self._set(f"{at}.wkv.weight", (dim + channel, self.channel(token)), 1)
        self._set(f"{at}.ape", (EVERY, [channel, dim + channel]), 0)
        self._set(f"{at}.norm.weight", channel, size / math.sqrt(dim))

    def _read(self, layer: str, channel: int, gain: float) -> None:
        """Add the mean of one channel over all heads to the gauge."""
        rank = self.config["o_lora_rank"]
        groups = slice(rank - RESERVED, None, rank)
        heads = slice(channel, None, self.config["head_dim"])
        share = gain / self.config["num_attention_heads"]
        self._set(f"{layer}.attn.wo_a.weight", (groups, heads), share)
        self._set(f"{layer}.attn.wo_b.weight", (self.channel(GAUGE), groups), 1)
