"""`python -m ktransformers.server.main`, which is `ktransformers serve` with the flags of KTransformers v0.3."""

import sys

from ktransformers.cli.main import main
from ktransformers.legacy.launch import OLD_SERVER

if __name__ == "__main__":
    main([OLD_SERVER, *sys.argv[1:]])
