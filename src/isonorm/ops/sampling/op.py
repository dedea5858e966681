"""`log_softmax` and `token_logprobs`, which share one operation."""

from typing import Any

import torch
from torch import Tensor

from isonorm.core.numerics import MAX_WIDTH
from isonorm.core.validation import check_number, check_tensor, is_broadcastable
from isonorm.ops.sampling import backward_op
from isonorm.ops.sampling.constants import MAX_TEMPERATURE, MIN_TEMPERATURE
from isonorm.ops.sampling.launch import prepare_launch
from isonorm.ops.sampling.problem import LogprobsOperands, LogprobsParams
from isonorm.runtime import library
from isonorm.runtime.operation import Axes, Derivative, GradDtypes, Operation, ShardingRule, TensorSpec
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


def log_softmax(logits: Tensor, *, temperature: float | Tensor = 1.0) -> Tensor:
    """`log_softmax(logits / temperature)` over the last dimension. Batch-invariant, and portable across devices.

    Args:
        logits: `[..., vocab]`, in float32, bfloat16 or float16, with `vocab` from 1 to 2**20. -inf masks a token.
        temperature: A number from 1e-30 to 1e30, or a tensor with one value per row that broadcasts to `[...]` or has
            the rank of `logits` and broadcasts to `[..., 1]`. A row whose value is out of that range is NaN.

    Returns:
        `[..., vocab]`, in float32. A row with a NaN, a +inf or no finite logit is NaN.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    return _run_forward(logits, None, temperature)


def token_logprobs(logits: Tensor, token_ids: Tensor, *, temperature: float | Tensor = 1.0) -> Tensor:
    """`log_softmax` at `token_ids`, bit for bit, without a `[..., vocab]` temporary in the forward or backward pass.

    Args:
        logits: As for `log_softmax`.
        token_ids: `[...]`, or `[..., K]` for K tokens per row, in int32 or int64.
        temperature: As for `log_softmax`.

    Returns:
        The shape of `token_ids`, in float32. An id of -100 gives 0, and any other id outside the vocabulary gives NaN.
        Neither has a gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    if token_ids is None:
        raise TypeError("token_ids must be a tensor, got NoneType")
    return _run_forward(logits, token_ids, temperature)


def _run_forward(logits: Tensor, token_ids: Tensor | None, temperature: Any, keep_statistics: bool = False) -> Any:
    temperature, temperatures = (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)
    operands = (logits, token_ids, temperatures, None, None, None, None, None)
    return run_operation(LOGPROBS_OPERATION, (temperature, keep_statistics), operands, _dispatch)


def _check_arguments(
    params: LogprobsParams, operands: LogprobsOperands[Any]
) -> tuple[LogprobsParams, dict[str, TensorSpec]]:
    logits, token_ids, temperatures = operands.x, operands.token_ids, operands.temperatures
    check_tensor("logits", logits)
    if logits.ndim == 0 or not 1 <= logits.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"logits must have a last dimension from 1 to {MAX_WIDTH}, got shape {tuple(logits.shape)}")
    row_shape = tuple(logits.shape[:-1])
    if token_ids is not None:
        check_tensor("token_ids", token_ids, (torch.int32, torch.int64), logits, "logits")
        if token_ids.ndim > logits.ndim or tuple(token_ids.shape[: len(row_shape)]) != row_shape:
            raise ValueError(
                f"token_ids must have shape {row_shape}, or that and one more dimension, got {tuple(token_ids.shape)}"
            )
    if temperatures is not None:
        check_tensor("temperature", temperatures, reference=logits, reference_name="logits")
        target_shape = (*row_shape, 1) if temperatures.ndim == logits.ndim else row_shape
        if not is_broadcastable(tuple(temperatures.shape), target_shape):
            raise ValueError(f"temperature must broadcast to {target_shape}, got shape {tuple(temperatures.shape)}")
    temperature = check_number("temperature", params.temperature, MIN_TEMPERATURE, MAX_TEMPERATURE, "a tensor or ")

    outputs = {"out": TensorSpec((logits if token_ids is None else token_ids).shape, torch.float32)}
    if params.keep_statistics:
        outputs["statistics"] = TensorSpec((*row_shape, 2), torch.float32)
    return LogprobsParams(temperature, params.keep_statistics), outputs


def _compute_gradients(
    params: LogprobsParams, saved: LogprobsOperands[Any], grad_outputs: LogprobsOperands[Any], grad_dtypes: GradDtypes
) -> dict[str, Tensor]:
    if "temperatures" in grad_dtypes:
        raise NotImplementedError("temperature has no gradient; detach it, or divide the logits by it")
    statistics = saved.statistics
    if statistics is None:  # the operator was exported without gradients
        temperature = params.temperature if saved.temperatures is None else saved.temperatures
        _, statistics = _run_forward(saved.x, saved.token_ids, temperature, keep_statistics=True)
    return {"x": backward_op.run_backward(params.temperature, saved, grad_outputs.out, statistics)}


def _get_axes(_: LogprobsParams, operands: LogprobsOperands[Any]) -> dict[str, Axes]:
    """Rows may be sharded, and the vocabulary may not."""
    row_axes = tuple(range(operands.x.ndim - 1))

    def get_tensor_axes(tensor: Tensor | None) -> Axes:
        return row_axes if tensor is not None and tensor.ndim < operands.x.ndim else (*row_axes, None)

    axes = dict.fromkeys(("token_ids", "out"), get_tensor_axes(operands.token_ids))
    axes |= dict.fromkeys(("x", "statistics"), get_tensor_axes(operands.x))
    return axes | {"temperatures": get_tensor_axes(operands.temperatures)}


LOGPROBS_OPERATION = Operation(
    name="logprobs",
    params_type=LogprobsParams,
    operands_type=LogprobsOperands,
    outputs={"out": (), "statistics": ()},
    check=_check_arguments,
    prepare_launch=prepare_launch,
    unaligned_operands=("token_ids", "temperatures"),
    get_labels=lambda _: {"x": "logits", "temperatures": "temperature"},
    plan_key=("x", -1),
    dynamic_sizes={"x": 1, "token_ids": 0, "temperatures": 0},
    schema=Schema(
        inputs="Tensor x, Tensor? token_ids, Tensor? temperatures", options="float temperature, bool keep_statistics"
    ),
    derivative=Derivative(
        _compute_gradients,
        get_training_params=lambda params: LogprobsParams(params.temperature, keep_statistics=True),
        internal_outputs=("statistics",),
    ),
    sharding=ShardingRule(_get_axes),
)
_dispatch = library.register_operation(LOGPROBS_OPERATION)
