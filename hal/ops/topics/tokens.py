"""The ops that choose tokens: sampling, trees of drafts and lookups."""

from torch import Tensor

from hal.ops import lookup, sampling, trees
from hal.ops.arithmetic import wide
from hal.ops.types import SamplingState


class TokenOps:
    def sample(
        self,
        logits: Tensor,
        state: SamplingState,
        slots: Tensor,
        pending: Tensor,
        vocabulary: Tensor | None = None,
        *,
        greedy: bool = False,
        small_top_k: bool = False,
        tree: Tensor | None = None,
    ) -> Tensor:
        """(requests, rows, columns) -> int64 target token ids (requests, rows), in range even for NaN logits.

        `pending` is int64 (requests, p) with p >= rows - 1: uncommitted tokens after each request's history. The
        last row follows all of them, the row before it all but one, and so on. Column c is token `vocabulary[c]`,
        or token c without one. Of equal scores the first column wins. Given `tree`, bool (requests, rows, p), each row
        follows the pending tokens that it marks instead.

        `greedy` promises that these slots have a temperature of 0, and no penalty, bias or `min_tokens`.
        `small_top_k` promises the same, but allows any temperature beside a `top_k` from 1 to `SMALL_TOP_K`. A kernel
        may then look at a row's 1,024 highest logits alone, which matters only if ties make top-k keep more.
        """
        if greedy:
            columns = logits.argmax(-1)
            return columns if vocabulary is None else vocabulary[columns]
        return sampling.sample(logits, state, slots, pending, vocabulary, tree=tree)

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(rows, columns) -> each row's `count` highest, wide and falling, and their int64 columns.

        A row's columns are distinct and in range, even for NaN. Equal logits may go either way.
        """
        values, columns = logits.topk(count)
        return wide(values), columns

    def sampling_scores(
        self, logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        """What `sample` ranks columns by -> wide: processed logits + temperature * noise, or -inf where filters drop.

        `logits` is (requests, levels, rows, columns). Level d is for the token that follows each request's history
        after `ahead` + d more, which penalties do not count.
        """
        return sampling.sampling_scores(logits, state, slots, vocabulary, ahead)

    def best_first(self, tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        """The `nodes` likeliest paths' ends, best first -> their tokens (requests, nodes), and their `tree` mask.

        `tokens` is int64 (requests, levels, candidates), with nodes <= levels * candidates. `logprobs` is wide
        (requests, levels, parents, candidates): of each candidate after each one of the level before. `parents` is 1
        where that makes no difference, and the root is parent 0. They are summed in float32, from -1e30 to 0, with NaN
        as the lowest. Of equal sums, the earlier node's child wins, and then the earlier candidate.

        The mask is bool (requests, 1 + nodes, 1 + nodes), the root first: each row marks itself and its ancestors.
        """
        return trees.best_first(tokens, logprobs, nodes)

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        """N-gram drafts from the int64 tables `tokens` (slots, capacity) and `lengths` (slots,).

        Finds the longest earlier match of each sequence's last `shortest` to `longest` tokens, the latest of equals.
        Returns the `count` tokens after it, going round again where they reach the end, and how many are drafts:
        `count`, or 0 with no match, when the tokens repeat the last one. Both are int64.
        """
        return lookup.ngram_lookup(tokens, lengths, slots, count, shortest, longest)

    def suffix_lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Drafts by a vote among the places where each sequence's end occurs earlier in it, or in `store`.

        The tables are as for `lookup`, and `store` is int32 (size,): other text, with -1 between its pieces. Returns
        `count` int64 tokens for each request, and the float32 chance that each is accepted with all before it, which is
        0 where there is no draft. `hal.ops.lookup` defines the vote.
        """
        return lookup.suffix_lookup(tokens, lengths, slots, count, store)
