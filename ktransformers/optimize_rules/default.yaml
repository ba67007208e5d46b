# For any MoE or dense model, on any machine: the experts and the embedding stay in RAM, and the linear layers and
# latent attention go to the default device. A GPU also takes as many experts as it has room for. All keep their weights
# as the file has them.

- match:
    class: ktransformers.operators.experts.StockExperts
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
  recursive: false

- match:
    class: ktransformers.operators.llama4.StockLlama4Moe
  replace:
    class: ktransformers.operators.llama4.KLlama4Moe

- match:
    class: ktransformers.operators.attention.StockMLA
  replace:
    class: ktransformers.operators.attention.KDeepseekV2Attention

- match:
    class: torch.nn.Linear
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs:
      generate_device: auto

- match:
    class: torch.nn.Embedding
  replace:
    class: ktransformers.operators.embedding.KTransformersEmbedding
