"""How far we and llama.cpp are from stock transformers in fp32 on the same dequantized weights.

python benchmarks/accuracy.py models/granite-Q4_K_M.gguf TEXT...
"""

import argparse
from pathlib import Path

import numpy as np
from engines import Dequantized, EngineProcess, LlamaCpp, Ours, first_tokens


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    reference = EngineProcess(Dequantized, arguments.gguf, arguments.threads)
    engines = {
        "ktransformers": EngineProcess(Ours, arguments.gguf, arguments.threads),
        "llama.cpp": EngineProcess(LlamaCpp, arguments.gguf, arguments.threads, {"n_ctx": 1024, "logits_all": True}),
    }
    print("| Text | Engine | Mean KL | Same top token |\n|---|---|---|---|")
    for text in arguments.texts:
        ids = first_tokens(text, 512)
        expected = log_softmax(reference.call("logits", ids))
        for name, engine in engines.items():
            actual = log_softmax(engine.call("logits", ids))
            divergence = (np.exp(expected) * (expected - actual)).sum(-1).mean()
            agreement = (expected.argmax(-1) == actual.argmax(-1)).mean()
            print(f"| {text.name} | {name} | {divergence:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
