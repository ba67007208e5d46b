"""The classes that rules name. See docs/rules.md."""
