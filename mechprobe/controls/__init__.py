"""Can the map be believed? Baselines, paired differences and erasure."""
