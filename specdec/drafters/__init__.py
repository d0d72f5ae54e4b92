"""Ways to guess the next tokens. They change the speed, never the output."""
