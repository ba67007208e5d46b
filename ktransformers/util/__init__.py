"""The modules that KTransformers' scripts import. See docs/migrating.md."""
