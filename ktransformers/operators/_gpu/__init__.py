"""The operators' GPU side. All but `setup` and `resources` need Triton, so they are imported when a GPU is used."""
