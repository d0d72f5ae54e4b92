"""From stored or random weights to packed layers, as values or as codes."""
