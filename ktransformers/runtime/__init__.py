"""The core: a batch, the model runner, the programs that it runs, the experts backends and the KV cache."""
