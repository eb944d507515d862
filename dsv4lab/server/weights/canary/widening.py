"""Widens the miniature into DeepSeek-V4's shapes and checkpoint format, with no training.

Every wide channel is a copy of one narrow channel, times a seeded gain. The squared gains of a
channel's copies add up to wide / narrow, so every RMS norm, and with it the model, stays the same.
Channels with a gain of 0 are left to circuits.py.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.random import RandomState  # unlike Generator, it draws the same in every release
from numpy.typing import NDArray

from dsv4lab.base.files import Json
from dsv4lab.server.weights.canary.circuits import RESERVED, Circuits

Array = NDArray[Any]
Tensors = dict[str, Array]

# The miniature's sizes.
HIDDEN = 128
HEAD = 64
RANK = 64  # of the queries, and of the output
INNER = 128  # of an expert
ROTARY = 16
HEADS = 4
EXPERTS = 4
STREAMS = 4  # of a hyper-connection

PAD_TOKEN = 2
COPIES = 3  # six experts of the canary stand for two of the miniature
FP8_BLOCK = 128
FP8_MAX = 448
FP4_BLOCK = 32
FP4_MAX = 6
IN_FP8 = (".wq_a", ".wq_b", ".attn.wkv", ".wo_a", ".wo_b", ".w1", ".w2", ".w3")
CLOSED = -30.0  # the logit of a hyper-connection's gate that lets nothing through


@dataclass(frozen=True)
class Channels:
    """For each wide channel, the narrow one that it copies, and its gain."""

    source: Array
    gain: Array
    narrow: int

    @classmethod
    def scaled(cls, source: Array, gain: Array, narrow: int) -> Self:
        power = np.bincount(source, gain**2, narrow)
        gain = gain * np.sqrt(len(source) / narrow / power)[source]
        return cls(source, gain.astype(np.float32), narrow)

    def copy(self, rows: Array) -> Array:
        """Widen values that take no gain, such as a norm's weights."""
        return rows[self.source]

    def write(self, matrix: Array) -> Array:
        """Widen the output side of a matrix."""
        return self.copy(matrix) * self.gain[:, None]

    def read(self, matrix: Array) -> Array:
        """Widen the input side of a matrix."""
        return matrix[..., self.source] * (self.gain * self.narrow / len(self.source))  # type: ignore[no-any-return]


def _gains(rng: RandomState, count: int) -> Array:
    return np.asarray(rng.choice([-1.0, 1.0], count) * rng.uniform(0.7, 1.3, count))


def _spread(rng: RandomState, narrow: int, wide: int) -> Channels:
    source = np.pad(rng.permutation(wide - RESERVED) % narrow, (0, RESERVED))
    gain = np.pad(_gains(rng, wide - RESERVED), (0, RESERVED))
    return Channels.scaled(source, gain, narrow)


def rotary_speeds(config: Json, compressed: bool) -> tuple[Array, Array]:
    """For each of the miniature's rotary pairs, the real pair nearest in speed, and its speed."""
    theta = config["compress_rope_theta" if compressed else "rope_theta"]
    count = config["qk_rope_head_dim"] // 2
    speeds = float(theta) ** (-np.arange(count) / count)
    wanted = speeds[:: 2 * count // ROTARY]
    if compressed:  # YaRN slows the slow pairs down
        yarn = config["rope_scaling"]
        turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
        fast, slow = (count * math.log(turns / yarn[b], theta) for b in ("beta_fast", "beta_slow"))
        ramp = np.interp(np.arange(count), [math.floor(fast), math.ceil(slow)], [0, 1])
        speeds = speeds * (1 - ramp + ramp / yarn["factor"])
    pairs = np.abs(np.log(speeds) - np.log(wanted)[:, None]).argmin(1)
    return pairs, speeds[pairs]


def _with_scales(name: str, values: Array, exponents: Array) -> Tensors:
    scales = (exponents + 127).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    return {f"{name}.weight": values, f"{name}.scale": scales}


def _exponents(peaks: Array, largest: float) -> Array:
    return np.ceil(np.log2(np.maximum(peaks, 1e-8) / largest)).astype(np.float32)


def fp8(name: str, matrix: Array) -> Tensors:
    """FP8 values, with a power of two for each block of 128 by 128."""
    blocks = matrix.reshape(len(matrix) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
    exponents = _exponents(np.abs(blocks).max((1, 3)), FP8_MAX)
    values = (blocks / np.exp2(exponents)[:, None, :, None]).astype(ml_dtypes.float8_e4m3fn)
    return _with_scales(name, values.reshape(matrix.shape), exponents)


def mxfp4(name: str, matrix: Array) -> Tensors:
    """Two FP4 values to a byte, with a power of two for every 32."""
    blocks = matrix.reshape(len(matrix), -1, FP4_BLOCK)
    exponents = _exponents(np.abs(blocks).max(2), FP4_MAX)
    values = (blocks / np.exp2(exponents)[..., None]).astype(ml_dtypes.float4_e2m1fn)
    codes = values.view(np.uint8).reshape(matrix.shape)
    return _with_scales(name, (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8), exponents)


def bf16(values: Array) -> Array:
    return values.astype(ml_dtypes.bfloat16)


def _stored(name: str, values: Array) -> Tensors:
    """A tensor in the format that the real checkpoint has for its name."""
    module, _, kind = name.rpartition(".")
    if kind != "weight":
        return {name: values}
    if ".experts." in name:
        return mxfp4(module, values)
    if module.endswith(IN_FP8):
        return fp8(module, values)
    return {name: bf16(values)}


class Widening:
    """Makes the canary's tensors from the miniature's (`narrow`), in the shapes of `config`."""

    def __init__(self, narrow: Tensors, config: Json, circuits: Circuits) -> None:
        self.narrow = narrow
        self.config = config
        self.circuits = circuits
        self.hidden = _spread(RandomState(0), HIDDEN, config["hidden_size"])
        known = len(narrow["embed_tokens.weight"])
        self.tokens = np.arange(config["vocab_size"])
        self.tokens[known:] = PAD_TOKEN

    def ends(self) -> Tensors:
        """The tensors before the first layer and after the last."""
        narrow = self.narrow
        hidden = self.hidden
        tensors = {
            "embed.weight": hidden.write(narrow["embed_tokens.weight"][self.tokens].T).T,
            "head.weight": hidden.read(narrow["head.weight"][self.tokens]),
            "norm.weight": hidden.copy(narrow["norm.weight"]),
        }
        return self._finished(tensors | self._connection("hc_head.hc", "hc_head"))

    def layer(self, number: int, seed: int) -> Tensors:
        """One of the miniature's layers. The names of its tensors start inside the layer."""
        at = f"layers.{number}"
        rng = RandomState(seed)
        tensors = self._attention(f"{at}.attn", rng)
        for part in ("attn", "ffn"):
            norm = f"{at}.{part}_norm.weight"
            connection = f"{at}.hc_{part}"
            tensors[norm] = self.hidden.copy(self.narrow[norm])
            tensors |= self._connection(connection, connection)
        tensors = self._finished(tensors) | self._experts(f"{at}.ffn", rng)
        return {name.removeprefix(f"{at}."): values for name, values in tensors.items()}

    def idle_layer(self, number: int) -> Tensors:
        """A layer that works and fills its caches, but whose hyper-connections drop the result.

        It has a seed of its own, so what it caches is unlike what the miniature's layer needs.
        """
        tensors = self.layer(number, seed=100 + number)
        gates_in = np.zeros(STREAMS)
        gates_out = np.full(STREAMS, CLOSED)
        mixing = CLOSED * (1 - np.eye(STREAMS))
        base = np.concatenate([gates_in, gates_out, mixing.ravel()]).astype(np.float32)
        for part in ("attn", "ffn"):
            tensors[f"hc_{part}_fn"] = np.zeros_like(tensors[f"hc_{part}_fn"])
            tensors[f"hc_{part}_base"] = base
        return tensors

    def _finished(self, tensors: Tensors) -> Tensors:
        finished: Tensors = {}
        for name, values in tensors.items():
            finished |= _stored(name, self.circuits.wire(name, values))
        return finished

    def _connection(self, old: str, new: str) -> Tensors:
        mixing = self.narrow[f"{old}_fn"]
        wide = self.hidden.read(mixing.reshape(len(mixing), STREAMS, HIDDEN))
        same = {f"{new}_{part}": self.narrow[f"{old}_{part}"] for part in ("base", "scale")}
        return {f"{new}_fn": wide.reshape(len(mixing), -1)} | same

    def _head(self, rng: RandomState, narrow: int, wide: int, compressed: bool) -> Channels:
        """The channels of one head. Each narrow rotary pair gets a wide one. The rest stay 0."""
        rotary = self.config["qk_rope_head_dim"]
        plain = wide - rotary
        source = np.append(rng.permutation(plain) % (narrow - ROTARY), np.zeros(rotary, int))
        gain = np.append(_gains(rng, plain), np.zeros(rotary))
        used = (plain + 2 * rotary_speeds(self.config, compressed)[0][:, None] + [0, 1]).ravel()
        source[used] = np.arange(narrow - ROTARY, narrow)
        gain[used] = 1
        return Channels.scaled(source, gain, narrow)

    def _attention(self, at: str, rng: RandomState) -> Tensors:
        config = self.config
        narrow = self.narrow
        hidden = self.hidden
        compressed = f"{at}.compressor.ape" in narrow
        count = config["num_attention_heads"]
        groups = config["o_groups"]
        heads_a_group = count // groups
        query = _spread(rng, RANK, config["q_lora_rank"])
        key = self._head(rng, HEAD, config["head_dim"], compressed)
        key_gain = math.sqrt(HEAD / config["head_dim"])  # keeps the scores as they were
        # The miniature has two groups of two heads.
        heads = np.arange(count) // heads_a_group % 2 * 2 + np.arange(count) % 2
        by_head = np.split(narrow[f"{at}.wq_b.weight"], HEADS)
        # Each head's query is normalised, so it can take any gain.
        queries = np.vstack([key.write(by_head[h]) * rng.uniform(1, 2) for h in heads])
        down = []
        up = []
        for group in range(groups):
            output = _spread(rng, RANK, config["o_lora_rank"])
            halves = np.hsplit(np.split(narrow[f"{at}.wo_a.weight"], 2)[group % 2], 2)
            from_heads = np.hstack([key.read(halves[h % 2]) for h in range(heads_a_group)])
            down.append(output.write(from_heads) / (key_gain * heads_a_group / 2))
            up.append(output.read(np.hsplit(narrow[f"{at}.wo_b.weight"], 2)[group % 2]))
        tensors = {
            f"{at}.wq_a.weight": hidden.read(query.write(narrow[f"{at}.wq_a.weight"])),
            f"{at}.wq_b.weight": query.read(queries),
            f"{at}.wkv.weight": hidden.read(key.write(narrow[f"{at}.wkv.weight"])),
            f"{at}.wo_a.weight": np.vstack(down),
            f"{at}.wo_b.weight": hidden.write(np.hstack(up)) / (groups / 2),
            f"{at}.q_norm.weight": query.copy(narrow[f"{at}.q_norm.weight"]),
            f"{at}.kv_norm.weight": key.copy(narrow[f"{at}.norm.weight"]) * key_gain,
            f"{at}.attn_sink": narrow[f"{at}.attn_sink"][heads],
        }
        if compressed:
            tensors |= self._compressor(f"{at}.compressor", key, key_gain)
        if f"{at}.indexer.wq_b.weight" in narrow:
            tensors |= self._indexer(f"{at}.indexer", query, rng)
        return tensors

    def _compressor(self, at: str, key: Channels, gain: float) -> Tensors:
        def halves(matrix: Array) -> list[Array]:  # two where the windows overlap, else one
            return np.split(matrix, len(matrix) // key.narrow)

        narrow = self.narrow
        read = self.hidden.read
        values = np.vstack([key.write(half) for half in halves(narrow[f"{at}.wkv.weight"])])
        gates = np.vstack([key.copy(half) for half in halves(narrow[f"{at}.wgate.weight"])])
        return {
            f"{at}.wkv.weight": read(values),
            f"{at}.wgate.weight": read(gates),
            f"{at}.ape": np.vstack([key.copy(half) for half in halves(narrow[f"{at}.ape"].T)]).T,
            f"{at}.norm.weight": key.copy(narrow[f"{at}.norm.weight"]) * gain,
        }

    def _indexer(self, at: str, query: Channels, rng: RandomState) -> Tensors:
        count: int = self.config["index_n_heads"]
        by_head = np.split(self.narrow[f"{at}.wq_b.weight"], HEADS)
        key = self._head(rng, len(by_head[0]), self.config["index_head_dim"], True)
        gains = rng.uniform(1, 2, count).astype(np.float32)
        queries = np.vstack([key.write(by_head[h % HEADS]) * gains[h] for h in range(count)])
        shares = np.tile(self.narrow[f"{at}.weights_proj.weight"], (count // HEADS, 1))
        return {
            **self._compressor(f"{at}.compressor", key, 1),
            f"{at}.wq_b.weight": query.read(queries),
            f"{at}.weights_proj.weight": self.hidden.read(shares) / gains[:, None],
        }

    def _expert(self, at: str, rng: RandomState) -> Tensors:
        hidden = self.hidden
        wide = self.config["moe_intermediate_size"] - RESERVED
        source = rng.permutation(wide) % INNER
        inner = Channels.scaled(source, rng.choice([-1.0, 1.0], wide), INNER)  # the clamp needs ±1
        share = np.asarray(rng.uniform(0.5, 1.5, wide))  # so that each copy is rounded differently
        share *= wide / INNER / np.bincount(source, share)[source]
        gate, down, up = (self.narrow[f"{at}.{name}.weight"] for name in ("w1", "w2", "w3"))
        more_rows = ((0, RESERVED), (0, 0))
        more_columns = ((0, 0), (0, RESERVED))
        return {
            "w1": np.pad(inner.copy(hidden.read(gate)), more_rows),
            "w2": np.pad(hidden.write(inner.read(down) * share.astype(np.float32)), more_columns),
            "w3": np.pad(inner.write(hidden.read(up)), more_rows),
        }

    def _experts(self, at: str, rng: RandomState) -> Tensors:
        """A layer's experts. Each of the four gets three copies, and the rest repeat those."""
        narrow = self.narrow
        count = self.config["n_routed_experts"]
        distinct = EXPERTS * COPIES
        order = rng.permutation(count)  # expert order[n] is variant n % 12, of expert n % 4
        tensors: Tensors = {}
        for name, matrix in self._expert(f"{at}.shared_experts", rng).items():
            tensors |= self._finished({f"{at}.shared_experts.{name}.weight": matrix})
        for variant in range(distinct):
            alike = order[variant::distinct]
            for name, matrix in self._expert(f"{at}.experts.{variant % EXPERTS}", rng).items():
                stored = self._finished({f"{at}.experts.{name}.weight": matrix})
                for whole_name, values in stored.items():
                    part = whole_name.removeprefix(f"{at}.experts.")
                    tensors |= {f"{at}.experts.{e}.{part}": values for e in alike}
        kinds = order.argsort() % EXPERTS
        tensors[f"{at}.gate.weight"] = bf16(self.hidden.read(narrow[f"{at}.gate.weight"][kinds]))
        if f"{at}.gate.tid2eid" in narrow:  # the hash layer uses every expert
            table = narrow[f"{at}.gate.tid2eid"][self.tokens]
            copies = rng.rand(*table.shape, count // EXPERTS).argsort()[..., :COPIES]
            chosen = order[copies * EXPERTS + table[..., None]]
            tensors[f"{at}.gate.tid2eid"] = chosen.reshape(len(table), -1).astype(np.int64)
        else:  # a low bias shuts out all but the twelve
            bias = narrow[f"{at}.gate.bias"][kinds]
            bias[order[distinct:]] = -100
            tensors[f"{at}.gate.bias"] = bias
        return tensors
