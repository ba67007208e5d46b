"""A source's config, tokenizer and generation defaults, and the match of its tensors to the model's."""
