"""The launches of `log_softmax`, `token_logprobs` and their gradients."""

import torch

from isonorm.backends.gpu import launcher
from isonorm.ops.sampling.gpu.config import make_launches
from isonorm.ops.sampling.problem import LogprobsProblem
from isonorm.runtime.operation import PreparedLaunch, WorkspaceLaunch


def prepare_launch(problem: LogprobsProblem, device: torch.device) -> PreparedLaunch:
    launches = make_launches(problem, launcher.get_target(device.index))
    launcher.load_kernels([launch.spec for launch in launches], (), device.index)
    return WorkspaceLaunch([launcher.make_launcher(*launch, device.index) for launch in launches], problem.workspaces)
