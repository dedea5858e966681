"""Installing a patch, and keeping it in place for the life of the model.

The root module and each transformers model within it get a `Guard`, which watches the modules down to the next guard.
When one of them has changed, the guard plans and installs the patch again before the call proceeds.
"""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from isonorm.models import overrides
from isonorm.models.forward import Block, Forward
from isonorm.models.interception import Intercepted, Level
from isonorm.models.overrides import GUARD_ATTRIBUTE
from isonorm.models.plan import (
    Options,
    Plan,
    Planner,
    find_fused_blocks,
    list_diffusers_models,
    list_transformers_models,
)
from isonorm.models.report import format_notes
from isonorm.models.snapshot import Snapshot

_REPLICA_ARGUMENT = "_isonorm_replica"
_FEATURE_METHOD = re.compile(r"get_\w+_features")  # multimodal code, which `generate` calls outside `forward`
_lock = threading.RLock()


class Guard:
    def __init__(self, module: nn.Module, options: Options) -> None:
        self.module, self.options = module, options
        self.snapshot: Snapshot | None = None
        self.dry_runs: dict[Any, Any] = {}
        self.accepted_problems: set[str] = set()
        self.padding_policy: Any = None
        self.hook = module.register_forward_pre_hook(run_guard, with_kwargs=True)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None, "dry_runs": {}, "check_function": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.check_function = lambda: self.check()  # Dynamo 2.11 takes a function as a constant, but not an object

    @torch.compiler.disable
    def check(self) -> None:
        """Install the patch again if the modules have changed. Raises NotImplementedError if `strict` refuses them."""
        if self.snapshot is None or not self.snapshot.is_current():
            with _lock:
                _refresh(self)


def _check_guard(module: nn.Module) -> None:
    if (guard := module.__dict__.get(GUARD_ATTRIBUTE)) is not None:
        _call_outside_graph(guard.check_function)


@torch.compiler.assume_constant_result
def _call_outside_graph(function: Callable[[], None]) -> bool:
    """Under `torch.compile` this runs once for each trace. Dynamo's own guards retrace when a module changes."""
    function()
    return True


@dataclass(frozen=True)
class Entry(Block):
    """The `forward` or `generate` of a transformers model, which checks its guard and prepares the positions."""

    body: Intercepted
    padding_policy: Any
    strict: bool = False

    @property
    def method_name(self) -> str:
        return self.body.method_name

    def apply(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        module = kwargs.pop(_REPLICA_ARGUMENT, module)
        _check_guard(module)
        if self.strict and "Quantized" in type(kwargs.get("cache", kwargs.get("past_key_values"))).__name__:
            raise NotImplementedError(
                "a quantized KV cache makes logits depend on the chunking; "
                "use another cache, or call isonorm.patch(model, strict=False)"
            )
        if self.padding_policy is not None:
            args, kwargs = self.padding_policy.prepare_arguments(module, args, kwargs)
        return self.body.apply(module, *args, **kwargs)


def run_guard(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The forward pre-hook, for a module that has no `Entry` or whose `forward` has been replaced since."""
    forward = module.__dict__.get("forward")
    has_entry = isinstance(forward, Forward) and isinstance(forward.replacement, Entry)
    guard = module.__dict__.get(GUARD_ATTRIBUTE)
    if guard is None or (has_entry and forward.module is module):  # type: ignore[union-attr]
        return None
    _check_guard(module)
    if guard.module is not module:  # a shallow copy, whose overrides may still be bound to the original
        for submodule in module.modules():
            overrides.rebind_overrides(submodule)
        if has_entry:
            return args, kwargs | {_REPLICA_ARGUMENT: module}
    return None if guard.padding_policy is None else guard.padding_policy.prepare_arguments(module, args, kwargs)


def get_guard(module: nn.Module) -> Guard | None:
    return vars(module).get(GUARD_ATTRIBUTE)


def apply_patch(model: nn.Module, options: Options) -> tuple[Plan, list[Callable[[], None]]]:
    """Patch `model`, in place of any earlier patch. Returns the plan, and the calls that restore the hub kernels."""
    with _lock:
        modules = dict(model.named_modules())
        dry_runs: dict[Any, Any] = {}
        restore_kernels = _disable_hub_kernels(model)
        try:
            plan = Planner(modules, options, dry_runs).build_plan()
            _check_problems(plan, options, "patch cannot make this model batch-invariant")
        except BaseException:
            for restore in restore_kernels:
                restore()
            raise
        _install(plan, options, unshare_configs=True)
        if guard := get_guard(model):
            guard.dry_runs = dry_runs
        return plan, restore_kernels


def remove_patch(model: nn.Module) -> None:
    with _lock:
        for module in model.modules():
            overrides.remove_all_overrides(module)
            if guard := vars(module).pop(GUARD_ATTRIBUTE, None):
                guard.hook.remove()
        if list_transformers_models(model.modules()):
            from isonorm.models import configs

            configs.switch_attention(model.modules(), set())


def _refresh(guard: Guard) -> None:
    def has_other_options(module: nn.Module) -> bool:
        return (other := get_guard(module)) is not None and other.options != guard.options

    _disable_hub_kernels(guard.module)
    plan = Planner(dict(_iterate_modules(guard.module, has_other_options)), guard.options, guard.dry_runs).build_plan()
    _check_problems(plan, guard.options, "the model has changed since patch, and is no longer batch-invariant")
    if new_problems := {name: note for name, note in plan.problems.items() if name not in guard.accepted_problems}:
        lines = "\n".join(format_notes(new_problems))
        warnings.warn(f"isonorm leaves these modules of the changed model unpatched:\n{lines}", stacklevel=2)
    if plan.unchecked:  # only without `strict`
        guards = {name: get_guard(module) for name, module in plan.modules.items()}
        plan.padding_policies = {name: each.padding_policy for name, each in guards.items() if each}
    _install(plan, guard.options, unshare_configs=False)


def _check_problems(plan: Plan, options: Options, summary: str) -> None:
    if options.strict and plan.problems:
        lines = "\n".join(format_notes(plan.problems))
        raise NotImplementedError(
            f"{summary}:\n{lines}\n"
            "Call isonorm.patch(model, strict=False) to patch the other modules and accept a result that is not "
            "batch-invariant, or isonorm.patch(model, only_norms=True) to replace only the norms."
        )


def _disable_hub_kernels(model: nn.Module) -> list[Callable[[], None]]:
    if not list_transformers_models(model.modules()):
        return []
    from isonorm.models import configs

    return configs.disable_hub_kernels(model)


def _install(plan: Plan, options: Options, unshare_configs: bool) -> None:
    root = plan.modules[""]
    models = set(list_transformers_models(plan.modules.values()))
    if models:
        from isonorm.models import configs, skeleton

        config_ids = plan.config_ids
        if unshare_configs and config_ids:
            config_ids = configs.unshare_configs(root, config_ids)
        configs.switch_attention(plan.modules.values(), config_ids)
        if plan.has_full_shapes:
            for module in plan.modules.values():
                skeleton.record_shapes(module)
    for name, module in plan.modules.items():
        _install_overrides(plan, options, name, module in models)

    # diffusers' own hooks and adapters wrap modules after `patch`, and the fused blocks check for that at each call.
    is_static = list_diffusers_models(plan.modules.values()) or find_fused_blocks(root, False)
    has_children = next(root.children(), None) is not None
    owners = {
        name: x for name, x in plan.modules.items() if x in models or (x is root and has_children and not is_static)
    }
    for name, module in plan.modules.items():
        if name in owners or get_guard(module):
            guard = vars(module)[GUARD_ATTRIBUTE] = get_guard(module) or Guard(module, options)
            guard.options, guard.padding_policy = options, plan.padding_policies.get(name)
            prefix = f"{name}." if name else ""
            guard.accepted_problems = {x.removeprefix(prefix) if x != name else "" for x in plan.problems}
            overrides.install_replicator(module)
    for module in plan.modules.values():
        if installed := get_guard(module):
            installed.snapshot = Snapshot([each for _, each in _iterate_modules(module, get_guard)])


def _install_overrides(plan: Plan, options: Options, name: str, is_model: bool) -> None:
    module, replacement = plan.modules[name], plan.replacements.get(name)
    settings = plan.settings.get(name)
    if is_model or name in plan.levels:
        level = Level.NONE if options.only_norms else plan.levels.get(name, Level.COMPILED)
        is_strict = options.strict and not options.only_norms
        body = Intercepted(level, replacement, overrides.get_foreign_forward(module) is not None)
        replacement = Entry(body, plan.padding_policies.get(name), is_strict) if is_model else body
    if replacement is None:
        overrides.remove_override(module)
    else:
        overrides.install_override(module, replacement, settings)
    if is_model:
        level = Level.NONE if options.only_norms else Level.ENFORCE if options.strict else Level.REWRITE
        method_names = filter(_FEATURE_METHOD.fullmatch, dir(type(module)))
        methods: dict[str, Any] = {each: Intercepted(level, method_name=each) for each in method_names}
        if hasattr(type(module), "generate"):  # it may build masks from the config before it calls `forward`
            from isonorm.models.continuous_batching import InitContinuousBatching
            from isonorm.models.generate_steps import Prefill, PrepareCache, UnpaddedIfPaged

            methods["generate"] = Entry(Intercepted(Level.NONE, method_name="generate"), UnpaddedIfPaged())
            steps: list[Any] = [PrepareCache(), Prefill(), InitContinuousBatching()]
            methods |= {step.method_name: step for step in steps if hasattr(type(module), step.method_name)}
        for method_name, method in methods.items():
            if method_name not in vars(module) or isinstance(vars(module)[method_name], Forward):
                overrides.install_override(module, method, None, method_name)


def _iterate_modules(root: nn.Module, is_excluded: Callable[[nn.Module], Any]) -> Iterator[tuple[str, nn.Module]]:
    """Yield `root.named_modules()`, without the descendants for which `is_excluded` holds or their submodules."""
    return root.named_modules({module for module in root.modules() if module is not root and is_excluded(module)})
