"""Between text and tokens: chat templates, tool-call and reasoning parsers, structured output and the detokenizer."""
