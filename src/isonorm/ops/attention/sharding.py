"""The sharding rule of attention: heads may be sharded, and so may the sequences of a padded batch."""

from typing import Any

from isonorm.ops.attention.problem import AttentionOperands, AttentionParams
from isonorm.runtime.operation import Axes, ShardingRule

_MATRICES = ("q", "k", "v", "out")
_PER_HEAD = ("sinks", "k_scale", "v_scale")
_PER_SEQUENCE = ("key_start", "key_end", "origin")


def _get_axes(_: AttentionParams, operands: AttentionOperands[Any]) -> dict[str, Axes]:
    present = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
    # A scale or a sink has one element, or one for each head, and a dimension of size 1 gets no axis.
    axes: dict[str, Axes] = {name: ("head",) * present[name].ndim for name in _PER_HEAD if name in present}
    if operands.cu_seqlens_q is not None:
        return axes | dict.fromkeys(_MATRICES, ("head", None))
    axes |= {name: ("batch", None)[: present[name].ndim] for name in _PER_SEQUENCE if name in present}
    return axes | dict.fromkeys(_MATRICES, ("batch", "head", None, None))


SHARDING_RULE = ShardingRule(_get_axes)
