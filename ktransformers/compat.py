"""What differs between the supported versions of transformers."""

import transformers

_VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])

# The name of the cache among the arguments and outputs of `forward` and `generate`.
CACHE_KEYWORD = "cache" if _VERSION >= (5, 24) else "past_key_values"
