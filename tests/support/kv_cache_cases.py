"""Inputs of KV cache writes, their expected results, and the GPU launches that they make."""

from dataclasses import dataclass, field
from unittest import mock

import torch

import isonorm
from isonorm.audit.inputs import make_edge_case_rows
from isonorm.backends import loader
from isonorm.ops.rowwise import kv_cache, qk_cache_op
from isonorm.runtime.plan import allocate_outputs
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, randn

PAGES, PAGE_SIZE, POSITION_COUNT = 4, 6, 9
SLOT_COUNT = PAGES * PAGE_SIZE

# For each layout: the pool's shape, and a function from the pool to the two caches. d is the larger head size.
LAYOUTS = {
    "nhd": (lambda h, d: (2, PAGES, PAGE_SIZE, h, d), lambda pool: pool.unbind(0)),
    "hnd": (lambda h, d: (PAGES, 2, h, PAGE_SIZE, d), lambda pool: pool.transpose(2, 3).unbind(1)),
    "interleaved": (lambda h, d: (PAGES, h, PAGE_SIZE, 2 * d), lambda pool: pool.transpose(1, 2).chunk(2, -1)),
    "slots": (lambda h, d: (2, SLOT_COUNT, h, d), lambda pool: pool.unbind(0)),
    "unaligned": (lambda h, d: (2, SLOT_COUNT, h, d + 3), lambda pool: pool[..., 1:].unbind(0)),
    "transposed": (lambda h, d: (2, PAGES, h, d, PAGE_SIZE), lambda pool: pool.permute(0, 1, 4, 2, 3).unbind(0)),
}


@dataclass(frozen=True)
class CacheCase:
    function: str = "qk_rms_norm"  # or "qk_rotary" or "write_kv_cache"
    layout: str = "nhd"
    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype | None = None
    scales: str | None = None  # "number", "tensor" or "per head"
    slots_dtype: torch.dtype = torch.int64
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 128
    v_head_size: int | None = None
    flat: bool = False  # q, k and v are [tokens, heads * d]
    in_place: bool = False
    transposed: bool = False  # in memory, the heads are the innermost dimension of q, k and v
    page_stride: int | None = None  # of an "nhd" pool
    rope: dict | None = field(default_factory=dict)  # options of `Rope`, and "rotary_dim"
    options: dict = field(default_factory=dict)  # of `qk_rms_norm`


class CacheCall:
    """The tensors of one call. q, k and v are slices of `qkv`, and the caches are views of `pool`."""

    def __init__(self, case, token_count=19, device="cpu"):
        self.case, head_size, v_head_size = case, case.head_size, case.v_head_size or case.head_size
        shapes = (case.heads, head_size), (case.kv_heads, head_size), (case.kv_heads, v_head_size)
        parts = [make_edge_case_rows((19, heads * d), case.dtype, seed) for seed, (heads, d) in enumerate(shapes)]
        self.qkv = torch.cat(parts, 1)[torch.arange(token_count) % 19].to(device)
        self.q, self.k, self.v = (
            part if case.flat else part.unflatten(1, shape)
            for part, shape in zip(self.qkv.split([heads * d for heads, d in shapes], 1), shapes, strict=True)
        )
        if case.transposed:
            self.q, self.k, self.v = (x.mT.contiguous().mT for x in (self.q, self.k, self.v))
        get_shape, self._split_pool = LAYOUTS[case.layout]
        pool_shape = get_shape(case.kv_heads, max(head_size, v_head_size))
        self.pool = randn(*pool_shape, dtype=case.cache_dtype or case.dtype, seed=1).to(device)
        if case.page_stride:  # the memory between the pages is never touched
            strides = self.pool.stride(1), case.page_stride, *self.pool.stride()[2:]
            self.pool = self.pool.new_empty_strided(pool_shape, strides).copy_(self.pool)
        self.k_cache, self.v_cache = self.get_caches(self.pool)
        self.slots = _make_slots(token_count, case.slots_dtype, device)
        per_head = torch.linspace(0.3, 1.7, case.kv_heads, device=device)
        self.scales = {
            None: {},
            "number": {"k_scale": 0.3, "v_scale": 3},
            "tensor": {"k_scale": per_head[0], "v_scale": per_head[-1:]},
            "per head": {"k_scale": per_head, "v_scale": per_head.half().repeat_interleave(2)[::2] * 3},
        }[case.scales]
        self.weights = [
            randn(x.shape[-1], dtype=case.dtype, seed=seed).to(device) for seed, x in enumerate((self.q, self.k))
        ]
        self.rope = None
        if case.rope is not None:
            options = {"head_size": head_size if case.flat else None, **case.rope}
            tables = randn(POSITION_COUNT, options.pop("rotary_dim", head_size), dtype=FP32).to(device).chunk(2, 1)
            positions = torch.arange(token_count, device=device) % POSITION_COUNT
            self.rope = isonorm.Rope(*tables, positions if case.flat else positions[:, None], **options)

    def get_caches(self, pool):
        k_cache, v_cache = self._split_pool(pool)
        return k_cache[..., : self.case.head_size], v_cache[..., : self.case.v_head_size or self.case.head_size]

    def run_qk(self, q, k, **options):
        if self.case.function == "qk_rotary":
            return isonorm.qk_rotary(q, k, self.rope, **options)
        return isonorm.qk_rms_norm(q, k, *self.weights, rope=self.rope, **self.case.options, **options)

    def run(self):
        """Return the results for q and k, or `()` for the write alone."""
        return self.run_on(self.q, self.k, self.v, self.k_cache, self.v_cache)

    def run_on(self, q, k, v, k_cache, v_cache):
        if self.case.function == "write_kv_cache":
            assert isonorm.write_kv_cache(k, v, k_cache, v_cache, self.slots, **self.scales) is None
            return ()
        outputs = {"q_out": q, "k_out": k} if self.case.in_place else {}
        return self.run_qk(q, k, cache=isonorm.KVCacheWrite(v, k_cache, v_cache, self.slots, **self.scales), **outputs)

    def compute_expected(self):
        """Return the results and the pool of the separate steps, and change nothing."""
        results = () if self.case.function == "write_kv_cache" else self.run_qk(self.q, self.k)
        pool, slots = self.pool.clone(), self.slots.long()
        tokens = ((slots >= 0) & (slots < SLOT_COUNT)).nonzero()[:, 0]
        sources = results[1] if results else self.k, self.v
        for source, cache, name in zip(sources, self.get_caches(pool), ("k_scale", "v_scale"), strict=True):
            values = source.unflatten(1, cache.shape[-2:]) if self.case.flat else source
            if cache.itemsize == 1:
                scale = self.scales.get(name, 1.0)
                scheme = isonorm.FP8(dtype=cache.dtype, scale=scale.reshape(-1, 1) if torch.is_tensor(scale) else scale)
                values, cache = isonorm.quantize(values, scheme).data.view(torch.uint8), cache.view(torch.uint8)
            cache[torch.unravel_index(slots[tokens], cache.shape[:-2])] = values[tokens]
        return results, pool


def _make_slots(token_count, dtype, device):
    """A strided tensor of distinct slots. Every fourth token is padding, and those past the cache's size are too."""
    slots = torch.randperm(max(token_count, SLOT_COUNT), generator=torch.Generator().manual_seed(0))[:token_count]
    limits = torch.iinfo(dtype)
    invalid = torch.tensor([-1, SLOT_COUNT, min(2**32, limits.max), limits.min])
    slots[3::4] = invalid[torch.arange(len(slots[3::4])) % len(invalid)]
    return slots.to(device, dtype).repeat_interleave(2)[::2]


def assert_matches_separate_steps(call, run=CacheCall.run):
    """The whole pool is compared, so no byte outside the slots may change. Nor may the inputs, unless in place."""
    (expected, expected_pool), qkv, v = call.compute_expected(), call.qkv.clone(), call.v.clone()
    assert_bitwise_equal(run(call), expected)
    assert_bitwise_equal(call.pool, expected_pool)
    assert_bitwise_equal(*(((call.q, call.k, call.v), (*expected, v)) if call.case.in_place else (call.qkv, qkv)))


def run_on_gpu_backend(call):
    """Run `call`, on CPU tensors, through the GPU's launch code. The caller replaces the functions of `launcher`.

    The launch receives the tensors in place of their addresses, and 0 for an absent one.
    """
    from isonorm.ops.rowwise.gpu import kv_cache_launch

    def run_operation(operation, params, operands, _):
        operands = operation.operands_type(*operands)
        params, outputs = operation.check(operation.params_type(*params), operands)
        operands = allocate_outputs(operands, outputs)
        alignment = 16 if operands.k_cache.data_ptr() % 16 == 0 else operands.k_cache.itemsize
        operation.prepare_launch(params, operands, alignment)(tuple(0 if t is None else t for t in operands))
        return tuple(getattr(operands, name) for name in outputs)

    with (
        mock.patch.object(loader, "load_backend", return_value=kv_cache_launch),
        mock.patch.object(kv_cache, "run_operation", run_operation),
        mock.patch.object(qk_cache_op, "run_operation", run_operation),
    ):
        return call.run()
