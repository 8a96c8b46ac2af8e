"""Which experts each token goes to, and the tables from which a kernel learns that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import warptune as wt


def choose_experts(g: wt.Values) -> Any:
    """Each token's distinct experts, of all `E * ep`. This rank has the first E.

    The time depends on them, so every set of a geometry's inputs has the same. Skewed routing follows Zipf's law.
    """
    rng, experts = np.random.default_rng(g.M), g.E * g.ep
    logits = rng.gumbel(size=(g.M, experts))
    if g.routing == "skewed":
        logits -= np.log1p(np.random.default_rng(0).permutation(experts))
    if g.ep > 1:
        logits[0, 0] = np.inf  # or a few tokens might leave this rank nothing to do
    return np.argsort(-logits, axis=1)[:, : g.top_k].astype(np.int32, order="C")


class Alignment(NamedTuple):
    """How an engine pads each expert's tokens to whole blocks. The tables' length decides its grid."""

    has_one_remote_group: bool = False  # for all of the other ranks' experts
    is_short_for_few_tokens: bool = True
    is_skipped_for_few_tokens: bool = False  # each pair of a token and an expert is then a block

    def is_skipped(self, g: wt.Values) -> bool:
        return self.is_skipped_for_few_tokens and g.ep == 1 and bool(4 * g.M * g.top_k <= g.E)

    def length(self, g: wt.Values, block: int) -> int:
        pairs, groups = int(g.M * g.top_k), int(g.E + 1 if self.has_one_remote_group else g.E * g.ep)
        if self.is_skipped(g) or (self.is_short_for_few_tokens and pairs < groups):
            return pairs * block
        length = pairs + groups * (block - 1)
        return length + -length % 4 * self.has_one_remote_group


def tables(alignment: Alignment, g: wt.Values, c: wt.Values, a: Mapping[str, Any]) -> dict[str, Any]:
    """The pairs sorted by expert and padded with an index past the last, each block's expert, and the padded count."""
    experts, block = np.asarray(a["topk_ids"]).ravel(), c.BLOCK_SIZE_M
    length = alignment.length(g, block)
    if alignment.is_skipped(g):
        return {"sorted_ids": None, "expert_ids": experts.copy(), "padded": np.array([length], np.int32)}
    if alignment.has_one_remote_group:
        experts = np.where(experts < g.E, experts, -1)
    present, counts = np.unique(experts, return_counts=True)
    blocks = -(-counts // block)
    padding = blocks * block - counts
    sorted_ids = np.full(length, experts.size, np.int32)
    places = np.arange(experts.size) + np.repeat(np.cumsum(padding) - padding, counts)
    sorted_ids[places] = np.argsort(experts.astype(np.int16 if g.E * g.ep < 2**15 else np.int32), kind="stable")
    expert_ids = np.full(-(-length // block), -1, np.int32)
    expert_ids[: blocks.sum()] = np.repeat(np.where(present < g.E, present, -1), blocks)
    return {"sorted_ids": sorted_ids, "expert_ids": expert_ids, "padded": np.array([blocks.sum() * block], np.int32)}
