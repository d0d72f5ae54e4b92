"""Products over quantized weights, whose codes stay at their own width in memory."""
