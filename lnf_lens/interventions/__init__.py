"""Prompts, hook recipes, metrics, the sweep and its statistics. Knows nothing of bits or tense."""
