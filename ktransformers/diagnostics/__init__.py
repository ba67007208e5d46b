"""What `doctor`, `bench` and `profile` measure."""
