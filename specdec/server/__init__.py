"""An OpenAI-compatible HTTP server. Needs the `server` extra."""
