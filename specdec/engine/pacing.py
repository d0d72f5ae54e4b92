"""How much of the waiting prompts a step may read while other requests decode."""

from collections import deque
from statistics import median_low

_USUAL_STEPS = 8  # a step that reads prompts may take as long as this many that do not
_UNNOTICED_SECONDS = 0.05  # and always this long
_FEWEST_TOKENS = 32
# A step that only decodes must be timed after this many that did more: at first, and from then on.
_FIRST_TIMING, _NEXT_TIMING = 2, 32


class Pacer:
    """Under constant arrivals every step would read prompts, so now and then it holds them back to time a decode step.

    Unless `retimes`, for the choice of depth, it does that only once.
    """

    def __init__(self, token_budget: int, retimes: bool) -> None:
        self._token_budget, self._retimes = token_budget, retimes
        self._decode_seconds: deque[float] = deque(maxlen=5)
        self._token_seconds: float | None = None  # a whole step's time, over its prompt tokens
        self._untimed = 0  # mixed steps since a decode step was timed

    def prompt_tokens(self) -> int | None:
        """None for no limit."""
        if self._untimed >= (_NEXT_TIMING if self._decode_seconds else _FIRST_TIMING):
            return 0
        return self._allowance()

    def decoded(self, seconds: float) -> None:
        """A step that only decoded, and was not held up."""
        self._decode_seconds.append(seconds)
        self._untimed = 0

    def read(self, tokens: int, seconds: float, mixed: bool) -> None:
        """A step that read prompts. A short one is mostly overhead, so it counts only if it was the faster."""
        rate, full = seconds / tokens, min(self._allowance() or 0, self._token_budget)
        if self._token_seconds is None or rate < self._token_seconds or 2 * tokens >= full:
            self._token_seconds = rate
        self._untimed += mixed and (self._retimes or not self._decode_seconds)

    def _allowance(self) -> int | None:
        if not self._token_seconds:
            return None
        usual = median_low(self._decode_seconds) if self._decode_seconds else 0
        return max(_FEWEST_TOKENS, int(max(_UNNOTICED_SECONDS, _USUAL_STEPS * usual) / self._token_seconds))
