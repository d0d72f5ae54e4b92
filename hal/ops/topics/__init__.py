"""The methods of `hal.Ops`, by topic. Their docstrings are the ops' contracts."""
