"""DeepSeek-V3 or R1 with attention and linear layers on a GPU and the experts in RAM, behind plain `model.generate`.

python examples/deepseek_on_a_gpu.py DeepSeek-V3-Q4_K_M-00001-of-00009.gguf
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from ktransformers import load_config, load_tokenizer, optimize_and_load_gguf

[weights] = sys.argv[1:]

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(load_config(weights))
optimize_and_load_gguf(model, "DeepSeek-V3-Chat.yaml", weights)

tokenizer = load_tokenizer(weights)
messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=20)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
