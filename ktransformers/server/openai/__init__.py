"""OpenAI's protocol: chat completions, completions, responses and the list of models."""
