"""EAGLE-3: one layer that runs once for each draft."""
