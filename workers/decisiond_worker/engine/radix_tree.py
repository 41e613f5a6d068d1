"""A radix tree from token sequences to values."""

from msgspec import Struct

from decisiond_worker.tokens import Tokens, find_common_prefix_length


class RadixNode[Value](Struct, eq=False):
    """`tokens` is the edge from `parent`, and `length` counts the tokens from the root. Every leaf has a value."""

    parent: "RadixNode[Value] | None"
    tokens: Tokens
    length: int
    children: "dict[Tokens, RadixNode[Value]]"
    """By the first token of their edge."""
    value: Value | None = None


def create_root[Value]() -> RadixNode[Value]:
    return RadixNode(None, "", 0, {})


def find_longest_match[Value](root: RadixNode[Value], tokens: Tokens) -> tuple[RadixNode[Value], int]:
    """Return the length of the longest prefix of `tokens` in the tree, after the node on whose edge it ends."""
    node, length = root, 0
    while child := node.children.get(tokens[length : length + 1]):
        if not tokens.startswith(child.tokens, length):
            return child, length + find_common_prefix_length(child.tokens, tokens[length : child.length], 1)
        node, length = child, child.length
    return node, length


def insert_tokens[Value](node: RadixNode[Value], matched_length: int, tokens: Tokens) -> RadixNode[Value]:
    """Return the node for `tokens`, given the result of `find_longest_match`. The caller must set its value."""
    if (parent := node.parent) and matched_length < node.length:
        offset = matched_length - parent.length
        head, node.tokens = node.tokens[:offset], node.tokens[offset:]
        node.parent = parent.children[head[0]] = RadixNode(parent, head, matched_length, {node.tokens[0]: node})
        node = node.parent
    if matched_length == len(tokens):
        return node
    leaf = node.children[tokens[matched_length]] = RadixNode(node, tokens[matched_length:], len(tokens), {})
    return leaf


def remove_value[Value](node: RadixNode[Value]) -> None:
    """Clear the node's value, and remove or merge the nodes that this makes redundant."""
    node.value = None
    if node.parent and not node.children:
        del node.parent.children[node.tokens[0]]
        node = node.parent
    if node.parent and node.value is None and len(node.children) == 1:
        _, child = node.children.popitem()
        child.tokens, child.parent = node.tokens + child.tokens, node.parent
        node.parent.children[child.tokens[0]] = child


def find_ancestor_value[Value](node: RadixNode[Value] | None, max_length: int) -> Value | None:
    """Return the value of the deepest node, from `node` up, whose length is at most `max_length`."""
    while node and (node.value is None or node.length > max_length):
        node = node.parent
    return node.value if node else None


def find_descendant_value[Value](node: RadixNode[Value]) -> Value:
    """Return a value from `node` down. It is the same value until the subtree changes."""
    while node.value is None:
        node = next(iter(node.children.values()))
    return node.value
