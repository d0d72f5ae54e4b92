"""What users are told when logits are not finite."""

CLEARED = (
    "A request's logits were not finite, but they are when it is read again alone. Its output is right, at the cost "
    "of that reading. The NaN came from a rejected draft, from padding, or from a fault in the backend."
)


def likely_cause(dtype: str, outputs: int) -> str:
    """For a sample that ends after this many `outputs`."""
    damage = "the checkpoint holds a NaN or an infinity, from a damaged file or from training that diverged"
    if dtype == "float16":
        cause = f"float16 overflowed: set dtype to bfloat16 or float32. Otherwise {damage}"
    else:
        cause = f"{damage}: check its weights, or download it again"
    return f"The model's logits are not finite (NaN or infinite) at output token {outputs + 1}. Most likely {cause}."
