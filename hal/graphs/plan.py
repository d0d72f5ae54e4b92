"""Which batch sizes get a graph."""

import bisect
import logging
from collections.abc import Iterable

from hal.errors import HalError

log = logging.getLogger(__name__)


class CapturePlan:
    """Graph sizes in tokens, each a whole number of requests and none above `max_size`. Pure arithmetic."""

    def __init__(self, sizes: Iterable[int], tokens_per_request: int = 1, max_size: int | None = None) -> None:
        if not isinstance(sizes, Iterable):
            raise HalError(f"sizes must be a list of positive integers, not {sizes!r}.")
        asked = list(sizes)
        _check(tokens_per_request, max_size, "A capture size", asked)
        whole = {-(-size // tokens_per_request) * tokens_per_request for size in asked}
        self.tokens_per_request = tokens_per_request
        self.max_size = max_size
        self.sizes = tuple(sorted(size for size in whole if max_size is None or size <= max_size))
        if asked and not self.sizes:
            log.warning(
                "No graph fits: at %d tokens a request the smallest capture size is %d, over the limit of %d. "
                "Steps will run eagerly; raise the limit to get graphs.",
                tokens_per_request,
                min(whole),
                max_size,
            )

    @classmethod
    def covering(cls, requests: int, tokens_per_request: int = 1, max_size: int | None = None) -> "CapturePlan":
        """A plan for every batch of up to `requests` that fits `max_size`, padding none by more than a third."""
        _check(tokens_per_request, max_size, "requests", [requests])
        if max_size is not None:
            requests = max(1, min(requests, max_size // tokens_per_request))
        counts, count = [requests], 1
        while count < requests:
            counts.append(count)
            count += 1 if count < 8 else 4 if count < 32 else 8 if count < 64 else 1 << (count.bit_length() - 3)
        return cls([count * tokens_per_request for count in counts], tokens_per_request, max_size)

    def padded(self, tokens: int) -> int | None:
        """The smallest size that holds `tokens`, or None where no graph fits."""
        at = bisect.bisect_left(self.sizes, tokens)
        return self.sizes[at] if at < len(self.sizes) else None

    def thinned(self, count: int) -> "CapturePlan":
        """At most `count` evenly spread sizes. The largest stays, so the same batches are covered."""
        total = len(self.sizes)
        kept = [self.sizes[total - 1 - step * total // count] for step in range(count)] if count < total else self.sizes
        return CapturePlan(kept, self.tokens_per_request, self.max_size)

    def __repr__(self) -> str:
        return (
            f"CapturePlan({list(self.sizes)}, tokens_per_request={self.tokens_per_request}, max_size={self.max_size})"
        )


def _check(tokens_per_request: int, max_size: int | None, name: str, counts: list[int]) -> None:
    for what, value in [
        ("tokens_per_request", tokens_per_request),
        ("max_size", 1 if max_size is None else max_size),
        *((name, count) for count in counts),
    ]:
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise HalError(f"{what} must be a positive integer, not {value!r}.")
