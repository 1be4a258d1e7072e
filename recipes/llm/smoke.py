"""Tunes a tiny language model with LoRA, on the device named by the argument: cpu or cuda."""

import sys

import peft
import torch
import transformers
from trl import SFTTrainer  # noqa: F401  trl imports its parts only when they are named.

device = sys.argv[1]
torch.manual_seed(0)
shape = transformers.LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
model = peft.get_peft_model(transformers.LlamaForCausalLM(shape), adapters).to(device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
tokens = torch.arange(16, device=device)[None]
losses = []
for _ in range(10):
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
if not losses[-1] < losses[0]:
    sys.exit(
        f"the model does not learn on {device}: its loss went from {losses[0]} to {losses[-1]}"
    )
print(f"torch {torch.__version__} and transformers {transformers.__version__} train on {device}")
