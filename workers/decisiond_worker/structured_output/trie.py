"""A trie of the token paths of a field's values. Only the nodes where paths diverge are scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from decisiond_worker.prompt import OutputSpec, Prompt, Scores
from decisiond_worker.protocol.types import ScoredField, ScoredValue
from decisiond_worker.scores import Rounds, compute_softmax
from decisiond_worker.tokens import Tokens, find_common_prefix_length

PromptFactory = Callable[[Tokens, tuple[OutputSpec, ...], bool], Prompt]
"""Creates the prompt for the shared prefix plus a path. The last argument is whether a later round extends it."""


@dataclass(frozen=True, slots=True, eq=False)
class TrieNode:
    """After `path`, each of `token_ids` leads to a child: another node, or the index of a value."""

    path: Tokens
    token_ids: tuple[int, ...]
    children: tuple["TrieNode | int", ...]

    def create_output(self, prefix_length: int) -> OutputSpec:
        return OutputSpec(prefix_length + len(self.path) - 1, self.token_ids)


def build_trie(paths: Sequence[Tokens]) -> TrieNode | int:
    """No path may be a prefix of another."""

    def build_node(values: list[int]) -> TrieNode | int:
        if len(values) == 1:
            return values[0]
        depth = find_common_prefix_length(paths[values[0]], paths[values[-1]])
        groups = {ord(token): list(group) for token, group in groupby(values, key=lambda value: paths[value][depth])}
        return TrieNode(paths[values[0]][:depth], tuple(groups), tuple(map(build_node, groups.values())))

    return build_node(sorted(range(len(paths)), key=paths.__getitem__))


def _iter_chains(node: TrieNode | int) -> Iterator[list[TrieNode]]:
    """Yield every node once, in chains that each lie on one path, so that one prompt scores a whole chain."""
    if isinstance(node, TrieNode):
        child_chains = (chain for child in node.children for chain in _iter_chains(child))
        yield [node, *next(child_chains, [])]
        yield from child_chains


def _score_trie(field: ScoredField, root: TrieNode | int, logits: dict[TrieNode, Scores]) -> ScoredValue:
    probabilities = np.zeros(len(field.values))
    stack, num_nodes = [(root, 1.0)], 0
    while stack:
        node, probability = stack.pop()
        if isinstance(node, TrieNode):
            stack += zip(
                node.children, (probability * value for value in compute_softmax(logits[node].tolist())), strict=True
            )
            num_nodes += 1
        else:
            probabilities[node] = probability
    index = _select_value_index(field, probabilities)
    return ScoredValue(index, float(probabilities[index]), tuple(probabilities.tolist()), num_nodes)


def _select_value_index(field: ScoredField, probabilities: Scores) -> int:
    if field.aggregate == "median":
        return int(np.searchsorted(probabilities.cumsum(), 0.5))
    if field.aggregate == "mean":
        return round(float(probabilities @ np.arange(len(probabilities))))
    return int(probabilities.argmax())


@dataclass(slots=True)
class _GreedyWalk:
    node: TrieNode | int
    probability: float = 1.0
    num_steps: int = 0

    def advance(self, logits: Scores) -> None:
        assert isinstance(self.node, TrieNode)
        probabilities = compute_softmax(logits.tolist())
        max_probability = max(probabilities)
        self.node = self.node.children[probabilities.index(max_probability)]
        self.probability *= max_probability
        self.num_steps += 1

    def to_scored_value(self) -> ScoredValue:
        assert isinstance(self.node, int)
        return ScoredValue(self.node, self.probability, (), self.num_steps)


def score_fields(
    fields: Sequence[ScoredField], tries: Sequence[TrieNode | int], prefix_length: int, create_prompt: PromptFactory
) -> Rounds[tuple[tuple[ScoredValue, ...], int, int]]:
    """Return the selected values, the number of tokens on their paths, and the number of rounds.

    The tries of non-greedy fields are scored in the first round, together with the first greedy step.
    """
    walks = {index: _GreedyWalk(tries[index]) for index, field in enumerate(fields) if field.is_greedy}
    pending_chains = [chain for index, trie in enumerate(tries) if index not in walks for chain in _iter_chains(trie)]
    logits: dict[TrieNode, Scores] = {}
    num_rounds = 0
    while (
        active_walks := {walk.node: walk for walk in walks.values() if isinstance(walk.node, TrieNode)}
    ) or pending_chains:
        pending_chains += [[node] for node in active_walks]
        scores = yield [
            create_prompt(
                chain[-1].path,
                tuple(node.create_output(prefix_length) for node in chain),
                _is_continued(chain[-1], active_walks),
            )
            for chain in pending_chains
        ]
        for chain, chain_logits in zip(pending_chains, scores, strict=True):
            logits.update(zip(chain, chain_logits, strict=True))
        for node, walk in active_walks.items():
            walk.advance(logits[node])
        pending_chains, num_rounds = [], num_rounds + 1
    scored_values = tuple(
        walks[index].to_scored_value() if index in walks else _score_trie(field, tries[index], logits)
        for index, field in enumerate(fields)
    )
    paths = ["", *sorted(node.path for node in logits)]
    return (
        scored_values,
        sum(len(later) - find_common_prefix_length(earlier, later) for earlier, later in pairwise(paths)),
        num_rounds,
    )


def _is_continued(node: TrieNode, active_walks: dict[TrieNode, _GreedyWalk]) -> bool:
    return node in active_walks and any(isinstance(child, TrieNode) for child in node.children)
