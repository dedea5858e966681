"""Calls as a back end receives them."""

import torch

from isonorm.ops.linear import op as linear_op
from isonorm.ops.linear.problem import LinearOperands, LinearParams
from isonorm.ops.rowwise import backward_op
from isonorm.ops.rowwise import checks as rowwise_checks
from isonorm.ops.rowwise import op as rowwise_op
from isonorm.ops.rowwise.backward_problem import BackwardOperands
from isonorm.ops.rowwise.problem import RowOperands, RowParams
from isonorm.runtime.plan import allocate_outputs


def build_row_problem(
    function,
    eps=1e-6,
    weight_offset=0.0,
    round_before_weight=False,
    quant=None,
    rope=None,
    gating=None,
    keep_statistics=False,
    round_sum=True,
    round_before_quant=True,
    **tensors,
):
    """Return the normalized params, the operands with their outputs, and the problem."""
    if rope:
        tensors |= dict(zip(("cos", "sin", "positions"), rope.tables, strict=True))
    if quant:
        tensors |= {"smooth": quant.smooth, "given_scale": quant.given_scale, "amax_bound": quant.amax_bound}
    params = RowParams(
        function=function,
        adds="residual" in tensors,
        eps=eps,
        weight_offset=weight_offset,
        round_to=round_before_weight,
        out_dtype=None,
        gating=gating,
        round_sum=round_sum,
        round_before_quant=round_before_quant,
        rotation=rope and rope.rotation,
        encoding=quant and quant.encoding,
        keeps_statistics=keep_statistics,
    )
    operands = RowOperands._make(map(tensors.get, RowOperands._fields))
    params, outputs = rowwise_checks.check_row_arguments(params, operands)
    operands = allocate_outputs(operands, outputs)
    return params, operands, rowwise_op.make_row_problem(params, operands, 16)


def build_backward_problem(function, grad_names, **tensors):
    """Return the forward pass's params, the operands with their outputs, and the problem."""
    params = backward_op.BackwardParams(function, 0.0, torch.float32, tensors["dy"].dtype, grad_names)
    operands = BackwardOperands._make(map(tensors.get, BackwardOperands._fields))
    _, outputs = backward_op.BACKWARD_OPERATION.check(params, operands)
    operands = allocate_outputs(operands, outputs)
    return params.forward, operands, backward_op.make_backward_problem(operands, 16)


def build_gemm_problem(x, weight, bias, out):
    """Return the operands and the problem."""
    params, operands = linear_op.pack_arguments(x, weight, bias, out.dtype)
    operands = LinearOperands(*operands)._replace(out=out)
    return operands, linear_op.make_gemm_problem(LinearParams(*params), operands, 16)
