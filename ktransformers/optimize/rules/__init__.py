"""Rule files: parsing them, and matching their rules to modules."""
