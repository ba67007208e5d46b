# DeepSeek-V3, R1 and Kimi-K2 on two GPUs, split at layer 30, with the routed experts on the CPU. `auto` is the GPU of
# a module's layer.
# KLinearMarlin rounds float weights to 4 bits, and runs quantized ones as the file has them.

- match:
    class: ktransformers.operators.attention.StockMLA
  replace:
    class: ktransformers.operators.attention.KDeepseekV2Attention
    kwargs:
      generate_device: auto

- match:
    class: torch.nn.Linear
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs:
      generate_op: KLinearMarlin
      generate_device: auto

- match:
    class: ktransformers.operators.experts.StockExperts
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
    kwargs:
      generate_op: KExpertsCPU
      generate_device: cpu
  recursive: false

- match:
    class: torch.nn.Embedding
  replace:
    class: ktransformers.operators.embedding.KTransformersEmbedding
    kwargs:
      generate_device: cpu

- match:
    name: ^model$
  replace:
    class: default
    kwargs:
      transfer_map:
        0: cuda:0
        30: cuda:1
