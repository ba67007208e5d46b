"""Their launch lines, as our commands. See docs/launch-lines.md. Importing them must not import torch."""
