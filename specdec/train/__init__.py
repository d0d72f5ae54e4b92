"""Making a drafter for a target, within a time budget."""
