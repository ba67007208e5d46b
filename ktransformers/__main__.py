"""`python -m ktransformers`."""

from ktransformers.cli.main import main

if __name__ == "__main__":
    main()
