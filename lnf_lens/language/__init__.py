"""Sentences, probes, induction scores and steering for the tense-transfer study."""
