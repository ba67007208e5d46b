"""What KTransformers' users already have, translated by tables so that the rest of the package stays free of it."""
