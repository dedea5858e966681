"""The backend selection that the forward and backward operations share."""

from typing import Any

from isonorm.backends import loader
from isonorm.ops.sampling.problem import BackwardParams, LogprobsOperands, LogprobsParams, make_logprobs_problem
from isonorm.runtime.operation import PreparedLaunch


def prepare_launch(
    params: LogprobsParams | BackwardParams, operands: LogprobsOperands[Any], alignment: int
) -> PreparedLaunch:
    problem, device = make_logprobs_problem(params.temperature, operands, alignment), operands.x.device
    return loader.load_backend(device, "sampling").prepare_launch(problem, device)
