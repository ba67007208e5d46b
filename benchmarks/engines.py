"""The engines that the benchmarks compare. Each runs in a process of its own, with its own threads and peak memory."""

import ctypes
import multiprocessing
import re
import time
from abc import ABC, abstractmethod
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Transformers:
    """Any model behind plain `model.generate`."""

    model: Any
    all_logits = False

    def logits(self, ids: list[int]) -> np.ndarray:
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].float().numpy()

    def fill(self, depth: int) -> None:
        from ktransformers.diagnostics.bench import Benchmark

        self.benchmark = None  # frees the last cache first
        self.benchmark = Benchmark(self.model, depth)

    def measure(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        options = {"logits_to_keep": 0} if self.all_logits else {}
        return {
            "prefill": self.benchmark.prefill(prompt_tokens, **options),
            "decode": self.benchmark.decode(new_tokens),
        }

    def decode(self, prompt: list[int], tokens: int) -> float:
        """Tokens a second of a greedy continuation, after its first."""
        import torch

        times = []

        class Clock:
            def __call__(self, ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
                times.append(time.perf_counter())
                return torch.tensor([False])

        options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
        with torch.inference_mode():
            self.model.generate(torch.tensor([prompt]), stopping_criteria=[Clock()], **options)
        return (len(times) - 1) / (times[-1] - times[0])


class Ours(Transformers):
    def __init__(self, path: Path, threads: int, rules: Path | None = None, all_logits: bool = False) -> None:
        import ktransformers

        self.all_logits = all_logits
        self.model, _ = ktransformers.load(path, rules=rules, threads=threads, device="cpu", speculation="off")


class Stock(Transformers):
    """The unquantized checkpoint."""

    def __init__(self, dtype: str, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self.model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)


class Dequantized(Stock):
    """Stock transformers in fp32 on the file's weights, as gguf-py reads them. No code of ours is involved."""

    def __init__(self, path: Path, threads: int) -> None:
        import gguf
        import torch

        super().__init__("float32", threads)
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

        def get(name: str) -> torch.Tensor:
            tensor = stored[f"{name}.weight"]
            return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

        def unpermuted(weight: torch.Tensor, heads: int) -> torch.Tensor:
            return weight.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)

        # The norms and routers are stored exactly, so the checkpoint's stay.
        config = self.model.config
        self.model.model.embed_tokens.weight.data = get("token_embd")  # the head is tied to it
        for index, layer in enumerate(self.model.model.layers):
            attention, experts, block = layer.self_attn, layer.block_sparse_moe.experts, f"blk.{index}"
            attention.q_proj.weight.data = unpermuted(get(f"{block}.attn_q"), config.num_attention_heads)
            attention.k_proj.weight.data = unpermuted(get(f"{block}.attn_k"), config.num_key_value_heads)
            attention.v_proj.weight.data = get(f"{block}.attn_v")
            attention.o_proj.weight.data = get(f"{block}.attn_output")
            experts.gate_up_proj.data = torch.cat([get(f"{block}.ffn_gate_exps"), get(f"{block}.ffn_up_exps")], dim=1)
            experts.down_proj.data = get(f"{block}.ffn_down_exps")


class TokenEvaluator(ABC):
    """llama.cpp or a fork. Windows and recurrent states cannot be cropped, so each measurement restores a copy."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._random = vocabulary, np.random.default_rng(0)

    def fill(self, depth: int) -> None:
        self._depth, self._state = 0, None
        self._speed(1, depth)
        self._depth, self._state = depth, self._save() if depth else None

    def measure(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        return {"prefill": self._speed(1, prompt_tokens), "decode": self._speed(new_tokens, 1)}

    def _speed(self, passes: int, tokens: int) -> float:
        batches = self._random.integers(self._vocabulary, size=(passes, tokens)).tolist()
        self._clear()
        if self._state is not None and not self._restore(self._state):
            raise RuntimeError("the filled cache could not be restored")
        start = time.perf_counter()
        for index, ids in enumerate(batches):
            self._evaluate(ids, self._depth + index * tokens)
        return passes * tokens / (time.perf_counter() - start)

    @abstractmethod
    def _evaluate(self, ids: list[int], position: int) -> None: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _save(self) -> ctypes.Array: ...

    @abstractmethod
    def _restore(self, state: ctypes.Array) -> bool: ...


class LlamaCpp(TokenEvaluator):
    def __init__(self, path: Path, threads: int, options: dict[str, Any]) -> None:
        import llama_cpp

        self.api = llama_cpp
        self.model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False, **options)
        super().__init__(self.model.n_vocab())

    def logits(self, ids: list[int]) -> np.ndarray:
        self.model.reset()
        self.model.eval(ids)
        return np.array(self.model.scores[: len(ids)])

    def _evaluate(self, ids: list[int], position: int) -> None:
        self.model.n_tokens = position
        self.model.eval(ids)

    def _clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.model.ctx), False)

    def _save(self) -> ctypes.Array:
        state = (ctypes.c_uint8 * self.api.llama_state_seq_get_size(self.model.ctx, 0))()
        self.api.llama_state_seq_get_data(self.model.ctx, state, len(state), 0)
        return state

    def _restore(self, state: ctypes.Array) -> bool:
        return self.api.llama_state_seq_set_data(self.model.ctx, state, len(state), 0) > 0


class BatchedLlamaCpp:
    """Several sequences in each call of `llama_decode`, as its own server has them."""

    def __init__(self, path: Path, threads: int, sequences: int, flash_attention: bool) -> None:
        import llama_cpp

        self.api, self.owner = llama_cpp, llama_cpp.Llama(str(path), verbose=False)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.flash_attn_type = 256 * sequences, sequences, int(flash_attention)
        options.n_threads = options.n_threads_batch = threads
        self.context = llama_cpp.llama_init_from_model(self.owner.model, options)
        self.batch = llama_cpp.llama_batch_init(256 * sequences, 0, 1)

    def decode(self, prompts: list[list[int]], tokens: int, banned: int) -> float:
        """Tokens a second in all, greedily, after each sequence's first."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)
        chosen = self._step(prompts, [0] * len(prompts), banned)
        start = time.perf_counter()
        for step in range(tokens - 1):
            chosen = self._step([[token] for token in chosen], [len(prompt) + step for prompt in prompts], banned)
        return len(prompts) * (tokens - 1) / (time.perf_counter() - start)

    def _step(self, pieces: list[list[int]], starts: list[int], banned: int) -> list[int]:
        batch, row = self.batch, 0
        for sequence, (piece, start) in enumerate(zip(pieces, starts, strict=True)):
            for place, token in enumerate(piece):
                batch.token[row], batch.pos[row], batch.logits[row] = token, start + place, place == len(piece) - 1
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
        batch.n_tokens = row
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(pieces), self.owner.n_vocab()))
        logits[:, banned] = -np.inf
        return logits.argmax(1).tolist()


_engine: Any = None


def _start(engine: type, *arguments: Any) -> None:
    global _engine
    _engine = engine(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def peak_memory() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


class EngineProcess:
    """An engine in its own process."""

    def __init__(self, engine: type, *arguments: Any) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_start, engine, *arguments).result()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, *arguments).result()

    def peak_memory(self) -> int:
        return self._process.submit(peak_memory).result()

    def fill(self, depth: int) -> None:
        self.call("fill", depth)
        self.measure(32, 4)  # warms up

    def measure(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        """Prefill and decode at the depth of the last `fill`, in tokens a second."""
        return self.call("measure", prompt_tokens, new_tokens)

    def close(self) -> None:
        self._process.shutdown()


def first_tokens(text: Path, count: int) -> list[int]:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(GRANITE)(text.read_text()[: 20 * count]).input_ids[:count]
    if len(ids) < count:
        raise SystemExit(f"{text} has only {len(ids)} tokens; {count} are needed")
    return ids
