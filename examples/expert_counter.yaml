# The routers of the first four layers go to expert_counter.py, which is found because it lies beside this file.

- match:
    name: '\.(router|gate)$'
    layers: 0-3
  replace:
    class: expert_counter.ExpertCounter
    kwargs:
      top: 4

- match: {class: ktransformers.operators.experts.StockExperts}
  replace: {class: ktransformers.operators.experts.KTransformersExperts}

- match: {class: torch.nn.Linear}
  replace: {class: ktransformers.operators.linear.KTransformersLinear}

- match: {class: torch.nn.Embedding}
  replace: {class: ktransformers.operators.embedding.KTransformersEmbedding}
