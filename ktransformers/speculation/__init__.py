"""Speculative decoding: proposers guess the next tokens, and the model verifies all of a draft in one step."""
