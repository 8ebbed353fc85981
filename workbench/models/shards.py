"""How a decoder layer's heads and neurons are divided among ranks. Shares need not be equal."""

import math
from dataclasses import dataclass
from itertools import pairwise

from workbench.errors import InputError
from workbench.layers.weights.shard_range import ShardRange
from workbench.models.spec import DecoderSpec

# Neurons are divided in runs of the usual 4-bit group, which also keeps dense rows aligned.
_NEURONS_AT_ONCE = 128


@dataclass(frozen=True)
class Shard:
    """Rank 0 also holds all that lies outside the decoder's layers."""

    rank: int
    heads: ShardRange
    kv_heads: ShardRange
    neurons: ShardRange
    delta_key_heads: ShardRange
    delta_value_heads: ShardRange
    expert_neurons: ShardRange  # of each expert

    @property
    def first_with_kv(self) -> bool:
        """False where an earlier rank holds a copy of the same KV head."""
        return self.heads.start * self.kv_heads.total == self.kv_heads.start * self.heads.total


def plan_shards(spec: DecoderSpec, ranks: int) -> list[Shard]:
    heads = min(spec.heads, spec.delta.key_heads) if spec.delta else spec.heads
    if ranks > (most := min(heads, spec.mlp_width)):
        raise InputError(
            f"tensor_parallel_size={ranks}, but a rank needs a head, and the model has {heads}: "
            f"give at most {most}."
        )
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        attention = [(kv * group, kv) for kv in _split(spec.kv_heads, ranks)]
    else:
        # Several ranks each keep a copy of one KV head, and share out the query heads that read it.
        attention = [
            (
                ShardRange(kv * group + q.start, kv * group + q.stop, spec.heads),
                ShardRange(kv, kv + 1, spec.kv_heads),
            )
            for kv, holders in enumerate(_split(ranks, spec.kv_heads))
            for q in _split(group, holders.size)
        ]
    neurons = _split_neurons(spec.mlp_width, ranks)
    of_experts = _split_neurons(spec.experts.width if spec.experts else 0, ranks)
    key_heads = _split(spec.delta.key_heads if spec.delta else 0, ranks)
    readers = spec.delta.value_heads // spec.delta.key_heads if spec.delta else 0
    return [
        Shard(rank, *attention[rank], neurons[rank], keys, keys * readers, of_experts[rank])
        for rank, keys in enumerate(key_heads)
    ]


def _split_neurons(total: int, ranks: int) -> list[ShardRange]:
    run = math.gcd(total, _NEURONS_AT_ONCE)
    while run > 1 and total // run < ranks:
        run //= 2
    return [part * run for part in _split(total // run, ranks)]


def _split(total: int, parts: int) -> list[ShardRange]:
    """Near-equal runs. The first is never the larger, since rank 0 has more to hold."""
    edges = (total * part // parts for part in range(parts + 1))
    return [ShardRange(start, stop, total) for start, stop in pairwise(edges)]
