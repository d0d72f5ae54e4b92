"""Running transformers' own model code over our paged attention, linear layers and experts.

The code sees each token as a sequence of one, so it can mix tokens only through the attention that we give it.
"""


class UnsupportedError(Exception):
    """Its message is a clause that says why a model cannot run in this way."""
