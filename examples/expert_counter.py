"""An operator of your own: it counts how often a router chooses each expert. expert_counter.yaml puts it to work.

python examples/expert_counter.py [MODEL]
"""

import sys
from pathlib import Path
from typing import Any

import torch

import ktransformers
from ktransformers.operators.base_operator import BaseInjectedModule


class ExpertCounter(BaseInjectedModule):
    def __init__(
        self,
        key: str,
        gguf_loader: Any,
        config: Any,
        orig_module: torch.nn.Module,
        prefill_device: str = "cpu",
        generate_device: str = "cpu",
        top: int = 3,  # from the rule's kwargs
    ) -> None:
        super().__init__(key, gguf_loader, config, orig_module, prefill_device, generate_device)
        self.top = top

    def load(self) -> None:
        super().load()  # the router's own weights
        self.counts = torch.zeros(len(self.weight), dtype=torch.int64)  # `weight` falls through to the router

    def forward(self, hidden_states: torch.Tensor) -> Any:
        outputs = self.orig_module(hidden_states)
        chosen = next(output for output in outputs if not output.is_floating_point())
        self.counts += chosen.flatten().cpu().bincount(minlength=len(self.counts))
        return outputs

    def favourites(self) -> list[int]:
        return self.counts.topk(self.top).indices.tolist()


if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = ktransformers.load(source, rules=Path(__file__).with_suffix(".yaml"))
    model.generate(**tokenizer("A mixture of experts is", return_tensors="pt").to(model.device), max_new_tokens=20)
    for module in model.modules():
        if hasattr(module, "favourites"):
            print(f"{module.key} favours the experts {module.favourites()}")
