# DeepSeek-V3, R1 and Kimi-K2 on one GPU: latent attention and the linear layers there, the routed experts on the CPU.
# KLinearMarlin rounds float weights to 4 bits, and runs quantized ones as the file has them.

- match:
    class: ktransformers.operators.attention.StockMLA
  replace:
    class: ktransformers.operators.attention.KDeepseekV2Attention
    kwargs:
      generate_device: cuda

- match:
    class: torch.nn.Linear
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs:
      generate_op: KLinearMarlin
      generate_device: cuda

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
    name: ""
  replace:
    class: default
    kwargs:
      generate_device: cuda
