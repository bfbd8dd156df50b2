"""What users call: sweeps, hook recipes, readouts, and their results."""
