"""The operation behind `qk_rms_norm` and `qk_rotary`: two row operations in one launch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from isonorm.backends import loader
from isonorm.ops.rowwise import checks, op
from isonorm.ops.rowwise.problem import RowOperands, RowParams, make_row_operands
from isonorm.rope import unpack_rope
from isonorm.runtime import library
from isonorm.runtime.operation import Derivative, GradDtypes, LaunchFn, Operation, TensorSpec
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


class QKOperands[T](NamedTuple):
    q: T
    k: T
    q_weight: T
    k_weight: T
    cos: T
    sin: T
    positions: T
    q_out: T
    k_out: T
    q_statistics: T
    k_statistics: T


# For q and for k: each field of `RowOperands` that is used, and its field in `QKOperands`
_FIELD_MAPS = [
    {"x": tensor, "cos": "cos", "sin": "sin", "positions": "positions"}
    | {name: f"{tensor}_{name}" for name in ("weight", "out", "statistics")}
    for tensor in "qk"
]


def make_row_selectors(names: Sequence[str]) -> list[Callable[[Sequence[int]], tuple[int, ...]]]:
    """For q and for k, a function from the addresses of `names` and a final 0 to those of a `RowOperands`."""
    return [
        operator.itemgetter(
            *[names.index(fields[name]) if fields.get(name) in names else -1 for name in RowOperands._fields]
        )
        for fields in _FIELD_MAPS
    ]


_select_q, _select_k = make_row_selectors(QKOperands._fields)


def split_qk_operands(operands: QKOperands[Any]) -> list[RowOperands[Any]]:
    return [
        make_row_operands(**{row_name: getattr(operands, name) for row_name, name in fields.items()})
        for fields in _FIELD_MAPS
    ]


def _check_arguments(params: Any, operands: QKOperands[Any]) -> tuple[RowParams, dict[str, TensorSpec]]:
    outputs: dict[str, TensorSpec] = {}
    for fields, row_operands in zip(_FIELD_MAPS, split_qk_operands(operands), strict=True):
        normalized, specs = checks.check_row_arguments(params, row_operands, fields)
        outputs |= {fields[name]: spec for name, spec in specs.items()}
    if operands.k.dtype != operands.q.dtype:
        raise TypeError(f"k must have q's dtype {operands.q.dtype}, got {operands.k.dtype}")
    if operands.k.device != operands.q.device:
        raise ValueError(f"k must be on q's device {operands.q.device}, got {operands.k.device}")
    return normalized, {name: outputs[name] for name in QKOperands._fields if name in outputs}


def _prepare_launch(params: RowParams, operands: QKOperands[Any], alignment: int) -> LaunchFn:
    device = operands.q.device
    problems = [op.make_row_problem(params, row_operands, alignment) for row_operands in split_qk_operands(operands)]
    launch = loader.load_backend(device, "rowwise").prepare_qk_launch(params, problems, device)

    def launch_qk(addresses: Sequence[int]) -> None:
        addresses = (*addresses, 0)
        launch(_select_q(addresses), _select_k(addresses))

    return launch_qk


def _run_separately(params: RowParams, operands: QKOperands[Any]) -> tuple[Any, ...]:
    return tuple([op.run_operands(params, row_operands) for row_operands in split_qk_operands(operands)])


def _compute_gradients(
    params: RowParams, saved: QKOperands[Any], grad_outputs: QKOperands[Any], grad_dtypes: GradDtypes
) -> dict[str, Tensor]:
    gradients: dict[str, Tensor] = {}
    parts = zip(_FIELD_MAPS, split_qk_operands(saved), split_qk_operands(grad_outputs), strict=True)
    for fields, row_saved, row_grad_outputs in parts:
        row_grad_dtypes = {row_name: grad_dtypes[name] for row_name, name in fields.items() if name in grad_dtypes}
        if row_grad_dtypes and row_grad_outputs.out is not None:
            results = op.ROWS_DERIVATIVE.backward(params, row_saved, row_grad_outputs, row_grad_dtypes)
            gradients |= {fields[row_name]: gradient for row_name, gradient in results.items()}
    return gradients


QK_OPERATION = Operation(
    name="pairs",
    params_type=RowParams,
    operands_type=QKOperands,
    outputs={"q_out": ("q",), "k_out": ("k",), "q_statistics": (), "k_statistics": ()},
    unaligned_operands=("positions",),
    check=_check_arguments,
    prepare_launch=_prepare_launch,
    run_empty=_run_separately,
    plan_key=("q", -1),
    dynamic_sizes=dict.fromkeys(QKOperands._fields, 1) | {"positions": 0},
    schema=Schema(
        inputs="Tensor x, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? positions",
        outputs="Tensor(a0!)? q_out, Tensor(a1!)? k_out",
        options=op.SCHEMA.options,
        field_names={"x": "q"},
    ),
    derivative=Derivative(
        backward=_compute_gradients,
        get_unused_tensors=lambda params, _: ("q_out", "k_out") if params.normalizes else ("q_out", "k_out", "q", "k"),
        get_training_params=op.ROWS_DERIVATIVE.get_training_params,
        internal_outputs=("q_statistics", "k_statistics"),
    ),
)
_dispatch_fused = library.register_operation(QK_OPERATION)


def _dispatch(params: RowParams, operands: QKOperands[Any]) -> Any:
    """DTensors run as two calls, since q and k may be sharded differently."""
    return _run_separately(params, operands) if library.is_sharded(operands) else _dispatch_fused(params, operands)


def run_qk(
    function: str,
    q: Any,
    k: Any,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: Any = 0.0,
    /,
    rope: Any = None,
    q_out: Any = None,
    k_out: Any = None,
    out_dtype: Any = None,
    round_to: Any = False,
    weight_offset: Any = 0.0,
) -> Any:
    """Pack a public call into `RowParams` and `QKOperands` and run it, as `op.run_rows` does."""
    rotation = cos = sin = positions = gating = None
    if rope is not None:
        rotation, (cos, sin, positions) = unpack_rope(rope)
    adds, round_sum, round_before_quant = False, True, True
    params = (function, adds, eps, weight_offset, round_to, out_dtype, gating, round_sum, round_before_quant, rotation)
    operands = (q, k, q_weight, k_weight, cos, sin, positions, q_out, k_out, None, None)
    return run_operation(QK_OPERATION, params, operands, _dispatch)
