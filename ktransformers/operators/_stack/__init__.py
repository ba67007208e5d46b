"""The decoder-stack operator: runs of whole decoder layers as one native call. The planner applies it, not a rule."""
