"""What `deferred_experts` costs in accuracy, on the granite model. It needs no GPU.

python benchmarks/deferral.py TEXT...

Every token is treated as a decoded one. tests/gpu/test_experts.py holds the GPU path to the hooks that are used here.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.deferral import deferring

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    texts = parser.parse_args().texts
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )

    print("| Text | Deferred | Mean KL | Same top token |\n|---|---|---|---|")
    for text in texts:
        ids = tokenizer(text.read_text()[: 20 * TOKENS], return_tensors="pt").input_ids[:, :TOKENS]
        expected = model(ids).logits[0].log_softmax(-1)
        for count in (1, 2, 4, 6):
            with deferring(model, count):
                actual = model(ids).logits[0].log_softmax(-1)
            divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
            agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
            print(f"| {text.name} | {count} | {divergence:.3f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
