"""Findings in plain words. Every sentence is chosen and filled in from a run's tables."""
