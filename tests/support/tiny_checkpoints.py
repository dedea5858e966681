"""Writes small checkpoints with random weights, in the formats of the released ones."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB_SIZE, SLIDING_WINDOW = 512, 48
IMAGE_TOKEN_ID, IMAGE_SIZE = 2, 56
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 384,  # its square root, Gemma's embedding scale, is not a bfloat16 value
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.06,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 1024}
_FAMILY_OPTIONS = {
    "qwen2": {},
    "qwen3": {"head_dim": 128, "rope_parameters": _YARN},
    "gemma3_text": {
        "head_dim": 64,
        "sliding_window": SLIDING_WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
}
_FP8_MAX = 448.0


def write_text_model(directory, model_type, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SHAPE, **_FAMILY_OPTIONS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norm weights and biases are initialized to constants
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory


def write_fp8_model(directory, quant_method, granularities):
    """Write Qwen3 with layer i quantized per `granularities[i]`. Per-tensor layers have a static input scale."""
    weights = load_file(write_text_model(directory, "qwen3") / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        granularity = granularities[int(name.split(".")[2])]
        scale_suffix = "_scale_inv" if (quant_method, granularity) == ("fp8", "block") else "_scale"
        weights[name], weights[name + scale_suffix] = _quantize_weight(weights[name].float(), granularity)
        if granularity == "tensor":
            weights[name.removesuffix("weight") + "input_scale"] = torch.tensor([0.1])
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    _update_config(directory, quantization_config=_make_quantization_config(quant_method, granularities))
    return directory


def write_llava_onevision(directory, tokenizer_path):
    """Write Qwen2 with a SigLIP tower in float16. An image tile has 196 tokens."""
    weights = load_file(write_text_model(directory, "qwen2", torch.float16) / "model.safetensors")
    tower_shape = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    tower_config = transformers.SiglipVisionConfig(**tower_shape, image_size=IMAGE_SIZE, patch_size=4)
    transformers.SiglipVisionModel(tower_config).save_pretrained(directory / "siglip")
    width = _SHAPE["hidden_size"]
    shapes = {"0.weight": (width, 96), "0.bias": (width,), "2.weight": (width, width), "2.bias": (width,)}
    weights |= {f"model.mm_projector.{name}": 0.06 * torch.randn(shape).half() for name, shape in shapes.items()}
    weights["model.image_newline"] = torch.randn(width).half()
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    _update_config(
        directory,
        architectures=["LlavaQwenForCausalLM"],
        model_type="llava",
        text_config=_SHAPE | {"model_type": "qwen2"},
        image_aspect_ratio="anyres_max_9",
        image_grid_pinpoints=[[rows * IMAGE_SIZE, columns * IMAGE_SIZE] for rows in (1, 2, 3) for columns in (1, 2, 3)],
        image_token_index=IMAGE_TOKEN_ID,
        mm_hidden_size=96,
        mm_patch_merge_type="spatial_unpad",
        mm_vision_select_layer=-2,
        mm_vision_tower=str(directory / "siglip"),
    )
    image_processor = transformers.SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_path)
    transformers.LlavaProcessor(image_processor, tokenizer).save_pretrained(directory)
    return directory


def _quantize_weight(weight, granularity):
    row_count, column_count = weight.shape
    block_shape = {"tensor": weight.shape, "channel": (1, column_count), "block": (128, 128)}[granularity]
    blocks = weight.view(row_count // block_shape[0], block_shape[0], -1, block_shape[1])
    scale = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
    scale *= 2.0 ** torch.randint(3, scale.shape)  # a scale that is applied to the wrong block gives a large error
    data = (blocks / scale).view_as(weight).to(torch.float8_e4m3fn)
    return data, scale.view(1) if granularity == "tensor" else scale[:, 0, :, 0].contiguous()


def _make_quantization_config(quant_method, granularities):
    if quant_method == "fp8":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    input_options = {
        "tensor": {"strategy": "tensor", "dynamic": False},
        "channel": {"strategy": "token", "dynamic": True},
        "block": {"strategy": "group", "group_size": 128, "dynamic": True},
    }
    groups = {
        f"group_{index}": {
            # SGLang reads the block size only from the target "Linear", which matches all remaining layers.
            "targets": ["Linear" if granularity == "block" else rf"re:.*layers\.{index}\..*_proj"],
            "weights": fp8
            | {"strategy": granularity, "dynamic": False}
            | ({"block_structure": [128, 128]} if granularity == "block" else {}),
            "input_activations": fp8 | input_options[granularity],
        }
        for index, granularity in enumerate(granularities)
    }
    return {"quant_method": quant_method, "format": "float-quantized", "config_groups": groups, "ignore": ["lm_head"]}


def _update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
