"""Many requests at once over one model: tokens in, tokens out."""
