"""The operation that writes the gradient of the logits."""

from typing import Any

from torch import Tensor

from isonorm.ops.sampling.launch import prepare_launch
from isonorm.ops.sampling.problem import BackwardParams, LogprobsOperands
from isonorm.runtime import library
from isonorm.runtime.operation import Operation, TensorSpec
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


def run_backward(temperature: float, inputs: LogprobsOperands[Any], dy: Tensor, statistics: Tensor) -> Tensor:
    """Return the gradient of `inputs.x`, in its dtype. `dy` and `statistics` are float32."""
    operands = (inputs.x, inputs.token_ids, inputs.temperatures, dy, statistics, None, None, None)
    return run_operation(BACKWARD_OPERATION, (temperature,), operands, _dispatch)


BACKWARD_OPERATION = Operation(
    name="logprobs_backward",
    params_type=BackwardParams,
    operands_type=LogprobsOperands,
    outputs={"out": ()},
    check=lambda params, operands: (params, {"out": TensorSpec(operands.x.shape, operands.x.dtype)}),
    prepare_launch=prepare_launch,
    run_empty=lambda _, operands: operands.out.zero_(),  # rows with no token ids
    unaligned_operands=("x", "token_ids", "temperatures", "saved_statistics"),  # a kernel tests the alignment of x
    plan_key=("x", -1),
    dynamic_sizes={"x": 1, "token_ids": 0, "temperatures": 0, "dy": 0, "saved_statistics": 1},
    schema=Schema(
        inputs="Tensor x, Tensor? token_ids, Tensor? temperatures, Tensor dy, Tensor saved_statistics",
        options="float temperature",
    ),
)
_dispatch = library.register_operation(BACKWARD_OPERATION)
