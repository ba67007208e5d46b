"""Between text and tokens: prompts, dialects of tools and reasoning, grammars and stop strings."""
