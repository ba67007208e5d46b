"""Mixtral, which GGUF files under the Llama architecture."""

from ktransformers.families.llama import Llama


class Mixtral(Llama):
    model_type = "mixtral"
