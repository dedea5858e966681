"""Fine-tuning a patched model. Training and sampling logits are bitwise identical. Needs the models extra."""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import isonorm

sizes = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
}
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, vocab_size=128, num_hidden_layers=2))
    prompt = torch.randint(128, (1, 8))
isonorm.patch(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

sample = model.generate(prompt, max_new_tokens=16, do_sample=True, output_logits=True, return_dict_in_generate=True)
output = model(sample.sequences, labels=sample.sequences)
differing_count = int((output.logits[:, 7:-1] != torch.stack(sample.logits, 1)).sum())
output.loss.backward()
optimizer.step()

loss_before, loss_after = output.loss.item(), model(sample.sequences, labels=sample.sequences).loss.item()
print(f"{differing_count} logits differ between sampling and training")
print(f"One step changed the loss from {loss_before:.2f} to {loss_after:.2f}")
