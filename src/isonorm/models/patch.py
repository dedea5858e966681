"""`patch(model)`."""

from typing import Any

import torch

from isonorm.models.overrides import find_override
from isonorm.models.report import PatchReport

__all__ = ["PatchReport", "patch"]


def patch(model: torch.nn.Module, *, strict: bool = True, only_norms: bool = False, fp8: bool = False) -> PatchReport:
    """Run the model's norms, linear layers, activations and attention through isonorm, in place.

    A transformers model becomes batch-invariant, and stays so when its mode, modules or settings change later.
    In a diffusers model only the norms are replaced, and Wan's blocks are fused. Classes, parameters and hooks are
    kept. A second call replaces the options of the first.

    Args:
        model: Any module.
        strict: Whether to refuse a transformers model that cannot be made batch-invariant. If False, its unsupported
            modules stay unpatched and are listed in the report.
        only_norms: Whether to replace only the norms, with no guarantee for the whole model.
        fp8: Whether the linear layers after the norms of Wan's blocks multiply in FP8.

    Returns:
        The modules that were replaced and those that were left, with an `undo` method.

    Raises:
        NotImplementedError: With `strict`, the model has an unsupported module. The model is then unchanged.
        TypeError: `model` is not a `torch.nn.Module`.
        ValueError: `fp8` is set, and the model has no Wan block.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    from isonorm.models import guard  # imports Dynamo, which takes seconds
    from isonorm.models.plan import Options

    options = Options(bool(strict), bool(only_norms), bool(fp8))
    earlier_options = {each: found.options for each in model.modules() if (found := guard.get_guard(each))}
    earlier_notes = {name: _describe_override(module) for name, module in model.named_modules()}
    plan, restore_kernels = guard.apply_patch(model, options)

    def undo_patch() -> None:
        if model not in earlier_options:
            guard.remove_patch(model)
        elif guard.get_guard(model) is None:  # the earlier patch has been undone
            return
        for module, module_options in earlier_options.items():
            if (found := guard.get_guard(module)) is None or found.options != module_options:
                guard.apply_patch(module, module_options)

    replaced = {
        name: note
        for name, note in plan.replaced.items()
        if earlier_notes[name] is None or earlier_notes[name] != _describe_override(plan.modules[name])
    }
    return PatchReport(
        replaced, plan.left, [*restore_kernels, undo_patch] if replaced or guard.get_guard(model) else []
    )


def _describe_override(module: torch.nn.Module) -> Any:
    override = find_override(module)
    return override and str(override.replacement)
