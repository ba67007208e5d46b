"""Native layers on a GPU. These modules need Triton, so they are imported only when a GPU is used."""
