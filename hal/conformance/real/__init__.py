"""Cases at the sizes of real models and loads, where kernels change algorithm and narrow indices overflow."""

from hal.conformance.real import attention, caches, graphs, layers, tokens

CASES = [*layers.CASES, *caches.CASES, *attention.CASES, *tokens.CASES, *graphs.CASES]
