"""`python -m ktransformers.local_chat`, which is `ktransformers chat` with the flags of KTransformers v0.3."""

import sys
from pathlib import Path

from ktransformers.cli.main import main
from ktransformers.legacy.launch import OLD_CHAT

if __name__ == "__main__":
    # Python puts a script's folder on the path, where transformers would take our `kernels` for Hugging Face's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    main([OLD_CHAT, *sys.argv[1:]])
