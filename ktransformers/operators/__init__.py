"""The classes that rules name. See docs/operators.md."""
