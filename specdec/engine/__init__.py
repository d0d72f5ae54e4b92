"""The engine: scheduling on the host, and the step on the device."""
