"""Making an EAGLE-3 head for a target, within a time budget."""
