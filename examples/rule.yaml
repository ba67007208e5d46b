# The experts and the linear layers in the C++ kernels. Each module goes to the first rule that matches it.

- match:
    name: '^model\.layers\..*\.experts$'
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
    kwargs:
      generate_op: KExpertsCPU
      generate_device: cpu
  recursive: false

- match:
    class: torch.nn.Linear
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs:
      generate_op: KLinearCPUInfer

- match:
    class: torch.nn.Embedding
  replace:
    class: ktransformers.operators.embedding.KTransformersEmbedding
