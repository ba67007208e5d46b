"""Rules (parse, check), then a plan (what goes where, in how many bytes), then injection and loading."""
