"""Recognising a norm module by running a copy of it, since class names are unreliable."""

import inspect
import math
import numbers
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm.core.numerics import FLOAT_DTYPES, MAX_WIDTH
from isonorm.models.behaviour import Behaviour, list_candidates
from isonorm.models.overrides import copy_unpatched
from isonorm.nn import DEFAULT_RMS_EPS

EPS_NAMES = ("variance_epsilon", "eps", "epsilon", "_eps")
# For a module that has none of those attributes.
COMMON_EPS_VALUES = (1e-5, 1e-6, DEFAULT_RMS_EPS)
DEFAULT_WIDTH = 384

PROBE_ELEMENTS = 4096
ROW_SCALES = (1e-4, 1e-3, 1e-2, 1.0, 10.0, 300.0)  # small rows expose eps, and large ones clipping

# Between two orders of summation a few 16-bit results differ. Between two roundings, a fifth or more do.
MAX_MISMATCH_RATIO = 0.02
FLOAT32_TOLERANCE = 2e-5

_BF16, _FP32 = torch.bfloat16, torch.float32
# The dtypes of x and of the parameters, and the number of leading dimensions. The first trial must run. A module that
# raises in another trial is never called with such input.
_TRIALS = (
    (_FP32, _FP32, 2),
    (_BF16, _BF16, 2),
    (_BF16, _FP32, 2),
    (_FP32, _BF16, 2),
    (_FP32, _FP32, 1),
    (_FP32, _FP32, 3),
)


class UnrecognisedError(Exception):
    """The reason why a module has no replacement. Its own code may still be verified or intercepted."""


class UnsupportedModuleError(UnrecognisedError):
    """The reason why a module cannot be made batch-invariant by any means."""


class _Observation(NamedTuple):
    x: Tensor
    parameters: dict[str, Tensor]
    y: Tensor


def may_be_norm(module: torch.nn.Module) -> bool:
    """Return whether the module's class name or attributes suggest a norm."""
    if "norm" in type(module).__name__.lower():
        return True
    return not any(module.children()) and any(hasattr(module, name) for name in EPS_NAMES)


@torch.no_grad()
def recognise_norm(module: torch.nn.Module) -> Behaviour:
    """Return the behaviour that reproduces the module, which is neither called nor modified."""
    _check_structure(module)
    names = [name for name, _ in module.named_parameters()]
    shape = _get_normalized_shape(module)
    remaining = [
        behaviour
        for eps, eps_name in _list_eps_values(module)
        for behaviour in list_candidates(names, shape, eps, eps_name)
    ]
    for observation in _run_trials(module, names, shape):
        remaining = [behaviour for behaviour in remaining if _matches(behaviour, observation)]
        if not remaining:
            raise UnrecognisedError(
                f"no isonorm call reproduces it on {observation.x.ndim}-D {observation.x.dtype} input"
            )
    return remaining[0]


def _check_structure(module: torch.nn.Module) -> None:
    parameters = list(module.parameters())
    arguments = list(inspect.signature(copy_unpatched(module).forward).parameters)
    if any(parameter.dtype not in FLOAT_DTYPES for parameter in parameters):
        raise UnsupportedModuleError("its parameters are not float32, bfloat16 or float16")
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise UnsupportedModuleError("its parameters are not initialized")
    reasons = {
        "it has submodules, which are considered on their own": next(module.children(), None) is not None,
        "it has buffers": next(module.buffers(), None) is not None,
        f"its forward takes ({', '.join(arguments)}), not one tensor": len(arguments) != 1,
        "it has more parameters than a weight and a bias": len(parameters) > 2,
    }
    for reason, applies in reasons.items():
        if applies:
            raise UnrecognisedError(reason)


def _list_eps_values(module: torch.nn.Module) -> list[tuple[float, str | None]]:
    """Return each candidate for eps, with the name of the attribute that holds it."""
    values: list[tuple[float, str | None]] = [
        (float(eps), name if type(getattr(module, name)) is float else None)
        for name in EPS_NAMES
        if isinstance(eps := getattr(module, name, None), numbers.Real)
    ]
    return values or [(eps, None) for eps in COMMON_EPS_VALUES]


def _get_normalized_shape(module: torch.nn.Module) -> tuple[int, ...]:
    declared = next((parameter.shape for parameter in module.parameters()), getattr(module, "normalized_shape", None))
    shape = tuple(declared) if isinstance(declared, tuple | list) and declared else (DEFAULT_WIDTH,)
    if not 1 < math.prod(shape) <= MAX_WIDTH:
        raise UnrecognisedError(f"its shape is {shape}, and probing needs 2 to {MAX_WIDTH} elements")
    return shape


def _run_trials(module: torch.nn.Module, names: list[str], shape: tuple[int, ...]) -> Iterator[_Observation]:
    generator = torch.Generator().manual_seed(0)

    def randn(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=_FP32, device="cpu")

    repeats = max(1, PROBE_ELEMENTS // (len(ROW_SCALES) * math.prod(shape)))
    for trial, (x_dtype, parameter_dtype, rank) in enumerate(_TRIALS):
        rows = [scale * (randn(repeats, *shape) + 0.5) for scale in ROW_SCALES]
        leading = {1: (-1,), 2: (2, -1), 3: (2, 3, -1)}[rank]
        x = torch.stack(rows).view(*leading, *shape).to(x_dtype)
        parameters = {name: randn(*module.get_parameter(name).shape).to(parameter_dtype) for name in names}
        clone = copy_unpatched(module)
        vars(clone).update(parameters)  # instance attributes take precedence over registered parameters
        clone.training = trial % 2 == 0
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                y = clone.forward(x.clone())
        except Exception as error:  # third-party code may raise anything
            if trial == 0:
                raise UnrecognisedError(
                    f"it raised {type(error).__name__} on CPU input of shape {tuple(x.shape)}"
                ) from error
        else:
            yield _Observation(x, parameters, y)


def _matches(behaviour: Behaviour, observation: _Observation) -> bool:
    """Return whether `behaviour` gives the observed result. It is computed in PyTorch, so no kernel is compiled."""
    weight, bias = (observation.parameters.get(name or "") for name in (behaviour.weight, behaviour.bias))
    normalized_dtype, out_dtype = behaviour.get_dtypes(observation.x.dtype, None if weight is None else weight.dtype)
    if not isinstance(observation.y, Tensor) or (observation.y.shape, observation.y.dtype) != (
        observation.x.shape,
        out_dtype,
    ):
        return False
    dims = tuple(range(-len(behaviour.joint_shape or (1,)), 0))
    y = observation.x.float()
    y = y - y.mean(dims, keepdim=True) if behaviour.centre else y
    y = (y * torch.rsqrt(y.square().mean(dims, keepdim=True) + behaviour.eps)).to(normalized_dtype).float()
    y = y if weight is None else y * (weight.float() + behaviour.weight_offset)
    y = y if bias is None else y + bias
    is_equal = torch.isclose(y.to(out_dtype).float(), observation.y.float(), FLOAT32_TOLERANCE, FLOAT32_TOLERANCE)
    is_near = torch.isclose(y, observation.y.float(), rtol=2**-5, atol=2**-5)
    return bool(is_near.all()) and float(is_equal.float().mean()) >= 1 - MAX_MISMATCH_RATIO
