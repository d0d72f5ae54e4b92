"""The device's side: loading a model, and running the plans that the engine sends."""
