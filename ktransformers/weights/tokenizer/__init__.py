"""Stock transformers tokenizers from files that transformers cannot read itself, or misreads."""
