"""The plan: what replaces each module, where it runs and how much memory it takes. No weight is read for it."""
