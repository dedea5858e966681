"""Checking the code between a transformers model's modules, by running its skeleton on a few tokens.

The same request runs alone, in a padded batch and in chunks. Two things are checked: which functions with
shape-dependent rounding each module calls, and whether the request's outputs agree up to rounding. Two more passes
find whether the model supports masks with holes and packed rows.
"""

import collections
import concurrent.futures
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from isonorm.models import configs, functions
from isonorm.models.inputs import InputPolicy
from isonorm.models.observer import ATTENTION_STUB_NAME, ERROR_ATTRIBUTE, Call, Observer
from isonorm.models.positions import PaddingPolicy, PositionsFromMask, RightPaddingOnly, get_parameter_names
from isonorm.models.skeleton import build_skeleton, restore_shapes

# No two of these sizes are equal, so a call with the same shapes in two passes does not depend on the input's shape.
LENGTH, PADDED_LENGTH, BATCH_SIZE = 6, 11, 3
MIN_DISTANT_POSITION = 2**15  # a model may extend a table of sines up to it
RELATIVE_TOLERANCE = 1e-4


@dataclass
class Findings:
    """The result of a dry run, by module name."""

    reached: set[str] = field(default_factory=set)
    needs_rewrite: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    unsupported_attention: dict[str, str] = field(default_factory=dict)
    padding_policies: dict[str, InputPolicy] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # of the models whose skeleton did not run
    has_restored_shapes: bool = False  # whether a skeleton ran only with the shapes from before sharding


class _Pass(NamedTuple):
    observer: Observer
    output: Any
    shape: tuple[int, int]  # of input_ids


def run_dry(modules: dict[str, nn.Module], replaced_names: set[str], skipped_names: set[str]) -> Findings:
    """Check each outermost text model and vision model among `modules`. No module is called or modified.

    Args:
        modules: A model's modules by name, parents first.
        replaced_names: The leaves that have a replacement.
        skipped_names: The modules that are known to be unsupported and that may be too slow to run.
    """
    findings = Findings()

    def check_models() -> None:
        build_dry_run = functools.partial(_DryRun, modules, replaced_names, skipped_names)
        models = {name: module for name, module in modules.items() if isinstance(module, PreTrainedModel)}
        for name, model in models.items():
            takes_text = model.main_input_name == "input_ids" and "input_ids" in get_parameter_names(model)
            if not takes_text or name in findings.reached:
                continue
            if error := _check_model(functools.partial(build_dry_run, name, False), findings):
                if _check_model(functools.partial(build_dry_run, name, False, is_sharded=True), findings):
                    findings.errors[name] = error
                else:
                    findings.has_restored_shapes = True
        checked_modules: set[nn.Module] = set()
        for name, model in models.items():
            takes_images = model.main_input_name == "pixel_values" and model not in checked_modules
            # If its input has another form, the same checks take place when the model is called.
            if takes_images and not _check_model(functools.partial(build_dry_run, name, True), findings):
                checked_modules.update(model.modules())

    # A new thread has none of the caller's autocast, inference mode, default device, stream or tracing modes.
    with concurrent.futures.ThreadPoolExecutor(1) as executor, warnings.catch_warnings(action="ignore"):
        executor.submit(torch.no_grad()(check_models)).result()
    return findings


def _check_model(build_dry_run: Callable[[str], "_DryRun"], findings: Findings) -> str | None:
    """Add a model's results to `findings`. Returns the error if it does not run with its own attention either."""
    try:
        build_dry_run(ATTENTION_STUB_NAME).check(findings)
    except Exception as error:  # third-party code may raise anything
        description = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        try:
            (dry_run := build_dry_run("eager")).check(findings)
        except Exception:
            return description
        for name, module in dry_run.modules.items():
            if configs.uses_attention_interface(module) and name in dry_run.observer.outputs:
                findings.unsupported_attention[name] = f"it fails with isonorm's attention ({description})"
    return None


class _DryRun:
    def __init__(
        self,
        modules: dict[str, nn.Module],
        replaced_names: set[str],
        skipped_names: set[str],
        root_name: str,
        takes_images: bool,
        attention_name: str,
        is_sharded: bool = False,
    ) -> None:
        self.takes_images, self.uses_stub = takes_images, attention_name == ATTENTION_STUB_NAME
        self.root_name, self.replaced_names = root_name, replaced_names
        self.model, clones = build_skeleton(modules[root_name], is_meta=takes_images)
        self.modules = {name: clones[module] for name, module in modules.items() if module in clones}
        self.observer = Observer(replaced_names)
        self.policies: dict[str, PaddingPolicy] = {}
        self.input_policies: dict[str, InputPolicy] = {}  # they wrap `policies`, once those have been selected
        self.parameter_names = get_parameter_names(self.model)
        self.cache_name = "cache" if "cache" in self.parameter_names else "past_key_values"

        config_ids = configs.select_configs(self.modules.values(), ())
        for name, module in self.modules.items():
            if id(config := configs.get_config(module)) in config_ids:
                configs.set_implementation(config, attention_name)
            if is_sharded:
                restore_shapes(module)
            if name in skipped_names:
                module.forward = _return_first_argument
            module.register_forward_pre_hook(functools.partial(self._enter_module, name), with_kwargs=True)
            module.register_forward_hook(lambda _, __, output, name=name: self.observer.exit_module(name, output))

        config = self.model.config.get_text_config()
        if not isinstance(getattr(config, "pad_token_id", None), int):
            config.pad_token_id = 0
        self.distant_position = max(getattr(config, "max_position_embeddings", None) or 0, MIN_DISTANT_POSITION)
        vocab_size = getattr(config, "vocab_size", None) or 32
        self.pad_id = config.pad_token_id % vocab_size
        token_ids = [token for token in range(min(vocab_size, 32)) if token != self.pad_id][::-1]
        self.tokens = torch.tensor((token_ids * PADDED_LENGTH)[:PADDED_LENGTH])

    def _enter_module(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.observer.enter_module(name, (args, kwargs))
        if name in self.input_policies:
            return self.input_policies[name].prepare_arguments(module, args, kwargs)
        return self.policies[name].prepare_arguments(args, kwargs) if name in self.policies else None

    def _run(self, input_ids: Tensor, **kwargs: Any) -> _Pass:
        if self.model.config.is_encoder_decoder and "decoder_input_ids" in self.parameter_names:
            kwargs["decoder_input_ids"] = self.tokens[:2].repeat(len(input_ids), 1)
        self.observer = Observer(self.replaced_names)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for LayerDrop
            with self.observer:
                output = self.model(input_ids=input_ids, **kwargs, return_dict=True)
        return _Pass(self.observer, output, (input_ids.shape[0], input_ids.shape[1]))

    def _run_padded(self, padding: tuple[int, int]) -> _Pass:
        input_ids = self.tokens.flip(0).repeat(BATCH_SIZE, 1)
        input_ids[0] = F.pad(self.tokens[:LENGTH], padding, value=self.pad_id)
        return self._run(input_ids, attention_mask=(input_ids != self.pad_id).long())

    def check(self, findings: Findings) -> None:
        """Add this model's results to `findings`, unless a forward pass raises."""
        if self.takes_images:
            self._check_images(findings)
            self._report_attention(findings)
        else:
            self._check_text(findings)

    def _report_attention(self, findings: Findings) -> None:
        for name, module in self.modules.items():
            if reason := vars(module).get(ERROR_ATTRIBUTE):
                findings.unsupported_attention[name] = reason

    def _check_text(self, findings: Findings) -> None:
        request = self.tokens[None, :LENGTH]
        alone = self._run(request)
        passes, is_decoder, mismatches = [alone], False, {}
        if self.cache_name in self.parameter_names and not self.model.config.is_encoder_decoder:
            prefill = self._run(request[:, :-1], use_cache=True)
            cache = getattr(prefill.output, self.cache_name, None)
            is_causal = self._compare(alone, prefill, align_start=True) is None
            is_decoder = cache is not None and (is_causal or self.model.can_generate())
        if is_decoder:  # directly after its prefill, since a model may keep state between the two
            passes.append(self._run(request[:, -1:], use_cache=True, **{self.cache_name: cache}))
        padded, mismatch = self._select_padding_policy(alone, is_decoder)
        mismatches["its result changes with padding or with the other rows of the batch"] = mismatch
        if is_decoder:
            mismatches["its result depends on how the sequence is chunked"] = self._compare(alone, passes[-1])
        passes.insert(1, padded)

        problems, needs_rewrite = _classify_calls([each.observer.calls for each in passes])
        if "position_ids" in self.parameter_names and not problems:
            reason = "its result depends on the longest sequence in the call"
            mismatches[reason] = self._compare_with_distant_row()
            if is_decoder:
                reason = "it takes positions from the cache's length, which left padding shifts"
                mismatches[reason] = self._compare_with_shifted_cache()
        if not problems:  # otherwise rounding alone may cause a mismatch
            problems = {name: reason for reason, name in reversed(mismatches.items()) if name is not None}
        findings.problems |= problems
        findings.needs_rewrite |= needs_rewrite
        findings.reached.update(*(each.observer.outputs for each in passes))
        self._report_attention(findings)
        findings.padding_policies |= self._build_input_policies(alone, is_decoder)

    def _build_input_policies(self, alone: _Pass, is_decoder: bool) -> dict[str, InputPolicy]:
        """Return a policy for each text model. It refuses holes and packed rows unless they give the result `alone`."""
        first_position = max((getattr(policy, "first_position", 0) for policy in self.policies.values()), default=0)
        self.input_policies = {
            name: InputPolicy(names, self.policies.get(name), is_decoder, first_position=first_position)
            for name in alone.observer.outputs
            if isinstance(self.modules[name], PreTrainedModel)
            and ("attention_mask" in (names := get_parameter_names(self.modules[name])) or name in self.policies)
        }
        request, others, half = self.tokens[:LENGTH], self.tokens[LENGTH:], LENGTH // 2
        # The holes hold ordinary tokens, since a model such as RoBERTa finds its positions from the padding's id.
        with_holes = torch.cat([request[:half], others, request[half:]])[None]
        mask = torch.tensor([[1] * half + [0] * len(others) + [1] * (LENGTH - half)])
        supports_holes = self._matches(alone, with_holes, half, attention_mask=mask)
        # A few tokens do not reach the end of an attention chunk.
        is_chunked = getattr(self.model.config.get_text_config(), "attention_chunk_size", None) is not None
        packed, cu_seq_lens = torch.cat([others, request])[None], torch.tensor([0, len(others), PADDED_LENGTH])
        supports_packing = is_decoder and not is_chunked and self._matches(alone, packed, cu_seq_lens_q=cu_seq_lens)
        return {
            name: replace(policy, supports_holes=supports_holes, supports_packing=supports_packing)
            for name, policy in self.input_policies.items()
        }

    def _matches(self, alone: _Pass, input_ids: Tensor, token_count: int = LENGTH, **kwargs: Any) -> bool:
        """Return whether the last `token_count` tokens have the same result as those of `alone`."""
        with contextlib.suppress(Exception):  # third-party code may raise anything
            return self.uses_stub and self._compare(alone, self._run(input_ids, **kwargs), count=token_count) is None
        return False

    def _check_images(self, findings: Findings) -> None:
        """Add what would raise in a call on images. The modules do not count as reached, since one size is tried."""
        config = self.model.config
        size = config.image_size if isinstance(config.image_size, tuple | list) else [config.image_size] * 2
        with self.observer:
            self.model(pixel_values=torch.empty(2, getattr(config, "num_channels", 3), *size, device="meta"))
        for name, calls in self.observer.calls.items():
            unsupported = [x for x in calls if not x.has_rewrite and x.function_name in functions.REDUCTIONS]
            if unsupported:
                findings.problems[name] = _describe_calls(unsupported)

    def _select_padding_policy(self, alone: _Pass, is_decoder: bool) -> tuple[_Pass, str | None]:
        """Set `self.policies` to the first with which a padded row equals the request alone, if there is one."""
        all_models: dict[str, Any] = {
            name: policy
            for name in alone.observer.outputs
            if isinstance(self.modules[name], PreTrainedModel)
            and (policy := PositionsFromMask.for_module(self.modules[name]))
        }
        # An outer model may compute positions of its own, such as multimodal ones, so the innermost is tried first.
        innermost = {
            name: policy
            for name, policy in all_models.items()
            if sum(self.modules[other] in set(self.modules[name].modules()) for other in all_models) == 1
        }
        one_based = {name: replace(policy, first_position=1) for name, policy in all_models.items()}  # as in PaliGemma
        padding = PADDED_LENGTH - LENGTH
        results = []
        for self.policies in (innermost, {}, all_models, one_based):
            padded = self._run_padded((padding, 0))
            results.append((padded, self._compare(alone, padded)))
            if results[-1][1] is None:
                return results[-1]
        if not is_decoder:
            self.policies = {}
            padded = self._run_padded((0, padding))
            if self._compare(alone, padded, align_start=True) is None:
                self.policies = {self.root_name: RightPaddingOnly(self.parameter_names)}
                return padded, None
        self.policies = innermost
        return results[0]

    def _compare_with_distant_row(self) -> str | None:
        input_ids, positions = self.tokens[:LENGTH].repeat(2, 1), torch.arange(LENGTH).repeat(2, 1)
        options = {"attention_mask": torch.ones_like(input_ids), "position_ids": positions}
        with contextlib.suppress(IndexError, RuntimeError, ValueError):  # a learned table has no distant position
            expected = self._run(input_ids, **options)
            positions[1] += self.distant_position
            return self._compare(expected, self._run(input_ids, **options))
        return None

    def _compare_with_shifted_cache(self) -> str | None:
        """Decode one token from a cache that reports a length as if it held a long run of padding."""
        passes = []
        with contextlib.suppress(IndexError, RuntimeError, ValueError, AttributeError):
            for shift in (0, self.distant_position):
                cache = getattr(self._run(self.tokens[None, :2], use_cache=True).output, self.cache_name)
                cache.get_seq_length = functools.partial(_add_to_result, cache.get_seq_length, shift)
                cache.get_query_offset = lambda *_, **__: 2
                options = {self.cache_name: cache, "position_ids": torch.tensor([[2]]), "use_cache": True}
                passes.append(self._run(self.tokens[None, 2:3], **options))
            return self._compare(passes[0], passes[1])
        return None

    def _compare(self, expected: _Pass, actual: _Pass, *, align_start: bool = False, count: int = 0) -> str | None:
        """Return None if row 0 has the same result in both passes, and otherwise the module where they diverge.

        The tokens that both passes have are the first ones with `align_start`, and otherwise the last ones. `count`
        limits their number.
        """
        count = count or min(expected.shape[1], actual.shape[1])
        common = slice(count) if align_start else slice(-count, None)
        is_prefix = align_start and actual.shape[1] < expected.shape[1]
        pooled_name = None if is_prefix else self.root_name  # whose outputs for a whole row are compared too

        def iterate_pairs(name: str, side: str) -> Iterator[tuple[Tensor, Tensor]]:
            tensors = (getattr(each.observer, side).get(name, ()) for each in (expected, actual))
            for x, y in zip(*tensors, strict=False):
                if x.ndim >= 2 and (x.shape[1], y.shape[1]) == (expected.shape[1], actual.shape[1]):
                    yield x[0, common], y[0, common]
                elif name == pooled_name and x.shape[:1] + y.shape[:1] == (expected.shape[0], actual.shape[0]):
                    yield x[0], y[0]

        def differs(name: str, side: str) -> bool:
            return any(
                x.shape == y.shape and (x - y).abs().max() > RELATIVE_TOLERANCE * x.abs().max()
                for x, y in iterate_pairs(name, side)
            )

        if not differs(self.root_name, "outputs"):
            return None
        causes = (name for name in expected.observer.outputs if differs(name, "outputs") > differs(name, "inputs"))
        return next(causes, self.root_name)


def _classify_calls(calls_by_pass: list[dict[str, set[Call]]]) -> tuple[dict[str, str], set[str]]:
    """Return the modules that are not batch-invariant with the reasons, and those that become so with rewrites."""
    problems, needs_rewrite = {}, set()
    for name in dict.fromkeys(name for calls in calls_by_pass for name in calls):
        alone, padded, *others = (calls.get(name, set()) for calls in calls_by_pass)
        # Calls on weights alone, such as DoRA's norm, have the same shapes in every pass and so the same bits.
        varying = alone.union(padded, *others) - (alone & padded)
        # A rewritten reduction is invariant only if its length is fixed, and so is not the sequence's.
        fixed_widths = set(map(_get_reduction_key, alone)) & set(map(_get_reduction_key, padded))
        unsupported = [
            call
            for call in varying
            if not call.has_rewrite
            or (call.function_name in functions.REDUCTIONS and _get_reduction_key(call) not in fixed_widths)
        ]
        if unsupported:
            problems[name] = _describe_calls(unsupported)
        elif varying:
            needs_rewrite.add(name)
    return problems, needs_rewrite


def _describe_calls(calls: list[Call]) -> str:
    names_by_caller = collections.defaultdict(set)
    for call in calls:
        names_by_caller[call.caller_name].add(call.function_name)
    listing = "; ".join(f"{', '.join(sorted(names))} in {caller}" for caller, names in sorted(names_by_caller.items()))
    return f"isonorm has no operation for what it computes ({listing})"


def _get_reduction_key(call: Call) -> tuple[Any, ...]:
    return call.function_name, call.reduction_size


def _return_first_argument(*args: Any, **kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())))


def _add_to_result(function: Callable[..., int], shift: int, *args: Any, **kwargs: Any) -> int:
    return function(*args, **kwargs) + shift
