"""One GRPO step with LoRA. The sampler and the trainer agree bit for bit, so every importance ratio is exactly 1.

Sampling decodes a left-padded batch, and training reads one packed row. Needs the models extra and peft.
"""

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isonorm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My favourite animal is", "Once upon a time, in a small town, there"]
GROUP_SIZE, NEW_TOKENS, CLIP_RANGE = 4, 6, 0.2

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
isonorm.patch(model)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)

# Sample a group of completions for each prompt.
prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
options = {"do_sample": True, "top_k": 0, "eos_token_id": [], "output_logits": True, "return_dict_in_generate": True}
sample = model.generate(**prompts, **options, num_return_sequences=GROUP_SIZE, max_new_tokens=NEW_TOKENS)
completions = sample.sequences[:, -NEW_TOKENS:]
sampled_logprobs = isonorm.token_logprobs(torch.stack(sample.logits, 1), completions)

# Reward long text, relative to the other completions of the same prompt.
rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(completions)], device=device)
rewards = rewards.view(-1, GROUP_SIZE)
advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)

# Pack the sequences into one row with no padding. Positions that restart mark the boundaries.
prompt_mask = prompts.attention_mask.repeat_interleave(GROUP_SIZE, 0)
is_real = torch.cat([prompt_mask, torch.ones_like(completions)], 1).bool()
packed = {"input_ids": sample.sequences[is_real][None], "position_ids": (is_real.cumsum(1) - 1)[is_real][None]}
sequence_ends = is_real.sum(1).cumsum(0)
logit_indices = sequence_ends[:, None] + torch.arange(-NEW_TOKENS - 1, -1, device=device)  # these predict completions


def compute_ratios():
    logits = model(**packed, use_cache=False, logits_to_keep=logit_indices.flatten()).logits
    return (isonorm.token_logprobs(logits.view(*completions.shape, -1), completions) - sampled_logprobs).exp()


def compute_loss(ratios):
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages).mean()


model.train()
ratios = compute_ratios()
assert (ratios == 1).all(), f"{int((ratios != 1).sum())} importance ratios differ from 1"
print(f"All {ratios.numel()} importance ratios are exactly 1")

loss = compute_loss(ratios)
loss.backward()
optimizer.step()
with torch.no_grad():
    print(f"One step changed the loss from {loss.item():.4f} to {compute_loss(compute_ratios()).item():.4f}")
