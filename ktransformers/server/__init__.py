"""HTTP only. Each protocol is a translation to and from the engine."""
