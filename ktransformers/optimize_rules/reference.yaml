# The same weights as under default.yaml, multiplied by torch in fp32, with the stock attention. Slow: it is for
# telling a fault in a kernel from a fault in the file.

- match:
    class: ktransformers.operators.experts.StockExperts
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
    kwargs:
      generate_op: KExpertsTorch
      generate_device: cpu
  recursive: false

- match:
    class: torch.nn.Linear
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs:
      generate_op: KLinearTorch

- match:
    class: torch.nn.Embedding
  replace:
    class: ktransformers.operators.embedding.KTransformersEmbedding
