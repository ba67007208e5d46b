"""`python -m ktransformers.local_chat`, which is `ktransformers chat`."""

import sys

from ktransformers.cli.main import main

if __name__ == "__main__":
    main(["chat", *sys.argv[1:]])
