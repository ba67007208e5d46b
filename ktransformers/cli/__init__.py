"""The command line: one file a command. They import torch only once they run, so that --help is quick."""
