"""A stock model, optimized by a rule file, behind plain `model.generate`.

python examples/generate.py [granite-Q4_K_M.gguf]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ktransformers import optimize_and_load_gguf

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME))
# Without a GGUF file, the weights are the hub's safetensors.
optimize_and_load_gguf(model, Path(__file__).with_name("rule.yaml"), *sys.argv[1:])

tokenizer = AutoTokenizer.from_pretrained(NAME)
messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
