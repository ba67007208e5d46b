"""The backends that compute a layer's routed experts."""
