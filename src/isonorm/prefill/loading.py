"""A model and its inputs, from a hub name or a directory."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image

from isonorm.prefill.prompts import InputError


class LoadedModel(NamedTuple):
    model: Any
    processor: Any  # a tokenizer, unless there are images
    requests: list[dict[str, Any]]  # `generate`'s inputs for each prompt


def load_model(
    name: str,
    prompts: list[str],
    image_files: list[Path],
    dtype: torch.dtype,
    device: torch.device,
    max_new_tokens: int,
) -> LoadedModel:
    """Load the weights last, so that bad input raises InputError before they are downloaded."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    images = list(map(_open_image, image_files))
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).is_dir():
        raise InputError(f"{name} is neither a directory nor a hub name")
    config = _load_pretrained(transformers.AutoConfig, name)
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not (takes_images or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise InputError(f"{name} is a {config.model_type} model; it must be a decoder that generates text")
    if images and not takes_images:
        raise InputError(f"{name} takes no images")

    processor = _load_pretrained(transformers.AutoProcessor if takes_images else transformers.AutoTokenizer, name)
    requests = [dict(_encode_prompt(processor, prompt, images, takes_images).to(device)) for prompt in prompts]
    max_length = max_new_tokens + max(request["input_ids"].shape[1] for request in requests)
    if max_length > (limit := getattr(config.get_text_config(), "max_position_embeddings", max_length)):
        raise InputError(f"a prompt and its completion come to {max_length} tokens; the maximum for {name} is {limit}")
    auto_class = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    return LoadedModel(_load_pretrained(auto_class, name, dtype=dtype).to(device), processor, requests)


def _load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, the formats and optional packages each have errors of their own
        raise InputError.from_error(f"cannot load {name}", error) from error


def _open_image(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return load_image(image)  # upright, and in RGB
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {file} as an image: {getattr(error, 'strerror', None) or error}") from error


def _encode_prompt(processor: Any, prompt: str, images: list[Image.Image], takes_images: bool) -> Any:
    if processor.chat_template is None:
        if images:
            raise InputError("the model has no chat template, which is required to position the images")
        return processor(text=prompt, return_tensors="pt")
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    chat = [{"role": "user", "content": parts if takes_images else prompt}]
    try:
        return processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    except ValueError as error:  # such as a prompt that has the model's own token for an image
        raise InputError.from_error("the model's processor refuses a prompt", error) from error
