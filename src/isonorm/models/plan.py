"""Deciding what `patch` does to each module of a model, before anything is modified."""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from isonorm.models import recognition
from isonorm.models.forward import Replacement
from isonorm.models.interception import Intercepted, Level
from isonorm.models.layers import FP8Linear
from isonorm.models.norm_probe import UnrecognisedError, UnsupportedModuleError
from isonorm.models.overrides import get_foreign_forward
from isonorm.models.settings import describe_config, describe_settings, describe_state, is_config, list_attributes

MAX_CACHED_DRY_RUNS = 8  # training and evaluation, with a few adapters on and off


class Options(NamedTuple):
    strict: bool
    only_norms: bool
    fp8: bool


@dataclass
class Plan:
    """What to install, by module name."""

    modules: dict[str, nn.Module]
    replacements: dict[str, Replacement] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # for which each recognised replacement is valid
    levels: dict[str, Level] = field(default_factory=dict)  # of the modules whose own code is intercepted
    padding_policies: dict[str, Any] = field(default_factory=dict)
    config_ids: set[int] = field(default_factory=set)  # of the configs that select isonorm's attention
    unchecked: dict[str, str] = field(default_factory=dict)  # the text models whose dry run raised, with the error
    has_full_shapes: bool = False  # whether the dry run succeeded with the current shapes of the parameters
    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # the part of `left` that `strict` refuses


def list_instances(modules: Any, module_name: str, class_name: str) -> list[Any]:
    """Return the instances of a library's class among `modules`, without importing the library."""
    base = getattr(sys.modules.get(module_name), class_name, ())
    return [module for module in modules if isinstance(module, base)]


def list_transformers_models(modules: Any) -> list[Any]:
    return list_instances(modules, "transformers.modeling_utils", "PreTrainedModel")


def list_diffusers_models(modules: Any) -> list[Any]:
    return list_instances(modules, "diffusers.models.modeling_utils", "ModelMixin")


def find_fused_blocks(model: nn.Module, fp8: bool) -> dict[nn.Module, Replacement]:
    fused = {}
    if "diffusers.models.transformers.transformer_wan" in sys.modules:
        from isonorm.models import wan

        fused = wan.find_replacements(model, fp8)
    if fp8 and not any(isinstance(replacement, FP8Linear) for replacement in fused.values()):
        raise ValueError("fp8=True applies to the linear layers of diffusers' Wan blocks, and this model has none")
    return fused


class Planner:
    """Builds a `Plan` from each module's recognition and, for a transformers model, from a dry run.

    Args:
        modules: The modules by name, the root first.
        dry_runs: A cache of earlier dry runs, which is updated.
    """

    def __init__(self, modules: dict[str, nn.Module], options: Options, dry_runs: dict[Any, Any]) -> None:
        self.modules, self.options, self.dry_runs = modules, options, dry_runs
        self.plan = Plan(modules)
        self.errors: dict[str, UnrecognisedError] = {}
        self.fused = find_fused_blocks(modules[""], options.fp8)
        self.diffusers_models = list_diffusers_models(modules.values())
        self.in_diffusers = {module for model in self.diffusers_models for module in model.modules()}
        models = [] if options.only_norms else list_transformers_models(modules.values())
        self.in_transformers = {module for model in models for module in model.modules()} - self.in_diffusers
        self.attention_modules: set[nn.Module] = set()
        # PyTorch's attention reads the weight of its output projection, and never calls that module.
        self.bypassed = {module.out_proj for module in modules.values() if isinstance(module, nn.MultiheadAttention)}

    def build_plan(self) -> Plan:
        if self.in_transformers:
            self._select_attention([])
        for name, module in self.modules.items():
            self._recognise(name, module)
        findings = self._apply_dry_run() if self.in_transformers else None
        blocks = {block for each in self.in_transformers if isinstance(each, nn.ModuleList) for block in each}
        for name, module in self.modules.items():
            if module in self.in_transformers:
                self._select_level(name, module, findings, module in blocks)
            elif not self._takes_only_norms(module):
                self._check_outside_transformers(name, module)
            self._report(name, module)
        self.plan.left |= self.plan.unchecked
        self.plan.problems |= self.plan.unchecked
        return self.plan

    def _takes_only_norms(self, module: nn.Module) -> bool:
        return self.options.only_norms or module in self.in_diffusers

    def _select_attention(self, unsupported: list[nn.Module]) -> None:
        from isonorm.models import configs

        candidates = [module for module in self.modules.values() if module in self.in_transformers]
        self.plan.config_ids = configs.select_configs(candidates, unsupported)
        self.attention_modules = {
            module
            for module in candidates
            if configs.uses_attention_interface(module) and id(module.config) in self.plan.config_ids
        }

    def _recognise(self, name: str, module: nn.Module) -> None:
        if module in self.bypassed or type(module) in recognition.NATIVE_CLASSES:
            return
        try:
            if module in self.fused:
                if get_foreign_forward(module):
                    raise UnsupportedModuleError("its forward is already overridden")
                self.plan.replacements[name] = self.fused[module]
                return
            only_norms, is_attention = self._takes_only_norms(module), module in self.attention_modules
            settings = describe_settings(module), is_attention
            if not only_norms:
                recognition.check_supported(module, name, module in self.in_transformers)
            if replacement := recognition.recognise_module(module, settings, only_norms, is_attention):
                self.plan.replacements[name], self.plan.settings[name] = replacement, settings
        except UnrecognisedError as error:
            self.errors[name] = error

    def _apply_dry_run(self) -> Any:
        from isonorm.models import dry_run

        modules = self.modules
        config_objects = {id(x): x for module in modules.values() for _, x in list_attributes(module) if is_config(x)}
        key = (*modules, *map(describe_state, modules.values()), *map(describe_config, config_objects.values()))
        if key not in self.dry_runs:
            if len(self.dry_runs) >= MAX_CACHED_DRY_RUNS:
                del self.dry_runs[next(iter(self.dry_runs))]
            leaves = {name for name in self.plan.replacements if recognition.is_leaf(modules[name])}
            self.dry_runs[key] = dry_run.run_dry(modules, leaves, set(filter(recognition.is_experts, modules)))
            self.plan.has_full_shapes = not (self.dry_runs[key].errors or self.dry_runs[key].has_restored_shapes)
        findings = self.dry_runs[key]

        self.plan.padding_policies = findings.padding_policies
        reached_modules = {modules[name] for name in findings.reached}
        for name, error in findings.errors.items():
            model: Any = modules[name]
            # A model such as CLIP needs images too, and its text model has then been checked on its own.
            if model.can_generate() or reached_modules.isdisjoint(model.modules()):
                self.plan.unchecked[name] = (
                    f"{type(model).__name__}: it cannot be checked, since a dry run raised {error}"
                )
        # A router is part of its mixture of experts, which has been refused already.
        mixtures = tuple(name.removesuffix("experts") for name in modules if recognition.is_experts(name))
        reasons = {name: reason for name, reason in findings.problems.items() if not name.startswith(mixtures)}
        if unsupported := findings.unsupported_attention:
            previous_modules = self.attention_modules
            self._select_attention([modules[name] for name in unsupported])
            for name, module in modules.items():
                if module in previous_modules and module not in self.attention_modules:
                    reasons[name] = unsupported.get(name, f"it shares its config with {next(iter(unsupported))}")
        for name, reason in reasons.items():
            if not isinstance(self.errors.get(name), UnsupportedModuleError):
                self.errors[name] = UnsupportedModuleError(reason)
        return findings

    def _select_level(self, name: str, module: nn.Module, findings: Any, is_block: bool) -> None:
        """Decide how much of the own code of a module within a transformers model is intercepted."""
        from isonorm.models.skeleton import is_transparent_wrapper

        is_replaced = name in self.plan.replacements and module not in self.attention_modules
        if isinstance(self.errors.get(name), UnsupportedModuleError) or (is_replaced and not is_block):
            return
        error = self.errors.pop(name, None)
        if is_transparent_wrapper(module) or recognition.has_exact_forward(module) or module in self.bypassed:
            return
        if (is_replaced and recognition.is_leaf(module)) or type(module) in recognition.NATIVE_CLASSES:
            return
        if name in findings.needs_rewrite:
            self.plan.levels[name] = Level.REWRITE
        elif name not in findings.reached:
            try:
                recognition.check_unobserved(module, self.attention_modules, is_intercepted=True)
                self.plan.levels[name] = Level.ENFORCE if self.options.strict else Level.REWRITE
            except UnrecognisedError as unobserved_error:
                self.errors[name] = error or unobserved_error
        elif is_block:  # blocks are also compiled one by one, without the model around them
            self.plan.levels[name] = Level.COMPILED
        if self.plan.levels.get(name, 0) >= Level.REWRITE and (name in findings.reached or recognition.is_leaf(module)):
            self.plan.replaced[name] = f"{type(module).__name__}: {Intercepted(Level.REWRITE)}"

    def _check_outside_transformers(self, name: str, module: nn.Module) -> None:
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            self.plan.levels[name] = Level.REWRITE  # the mode turns off the fast path, which bypasses the submodules
        is_settled = name in self.errors or name in self.plan.replacements or module in self.bypassed
        if not is_settled and type(module) not in recognition.NATIVE_CLASSES:
            try:
                recognition.check_unobserved(module, self.attention_modules, is_intercepted=False)
            except UnrecognisedError as error:
                self.errors[name] = error

    def _report(self, name: str, module: nn.Module) -> None:
        plan, class_name = self.plan, type(module).__name__
        if name in self.errors:
            plan.left[name] = f"{class_name}: {self.errors[name]}"
            if self.in_transformers and module not in self.in_diffusers:
                plan.problems[name] = plan.left[name]
        elif name in plan.replacements or module in self.attention_modules:
            plan.replaced[name] = f"{class_name}: {plan.replacements.get(name, 'attention')}"
        elif type(module) in recognition.NATIVE_CLASSES:
            plan.left[name] = f"{class_name}: it already runs through isonorm"
        elif module in self.diffusers_models and not self.options.only_norms:
            plan.left[name] = (
                f"{class_name}: diffusers' attention is not batch-invariant, so its matmuls stay PyTorch's"
            )
