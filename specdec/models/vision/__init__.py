"""The part of a model that turns images into rows of its residual stream."""
