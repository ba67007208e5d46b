"""Generation for the commands, free of any terminal or protocol."""
