"""Static analysis that splits a Jinja template into a state part and an independent question part.

A template's output is the concatenation of its top-level statements' outputs. In the immutable sandbox, one statement
can affect another only through a name: a variable, a namespace or a macro. Two halves that share no bound name
therefore render the same text separately as together. The analysis ignores scopes, so it errs toward not splitting.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Set

from jinja2 import nodes

# Other statements (inheritance, imports, autoescape) have effects that do not pass through a name.
_SUPPORTED_STATEMENTS = (
    nodes.Output,
    nodes.If,
    nodes.For,
    nodes.Break,
    nodes.Continue,
    nodes.Assign,
    nodes.AssignBlock,
    nodes.With,
    nodes.FilterBlock,
    nodes.Macro,
    nodes.CallBlock,
)
# These depend on the clock, on a random generator or on the whole render context.
_IMPURE_NAMES = frozenset({"strftime_now", "lipsum", "self", "json_memo"})


def split_statements(
    template: nodes.Template, request_variables: Set[str], question_variables: Set[str]
) -> tuple[list[nodes.Node], list[nodes.Node]] | None:
    """Return the statements of the state part and of the question part, or None if independence cannot be proved.

    The state part uses none of `question_variables`, and the question part none of `request_variables`.
    """
    statements = list(_iter_statements(template))
    if not all(map(_is_pure, _iter_nodes(statements))):
        return None
    split_index = next(
        (index for index, statement in enumerate(statements) if _find_names([statement]) & question_variables),
        len(statements),
    )
    state_part, question_part = statements[:split_index], statements[split_index:]
    state_names, question_names = _find_names(state_part), _find_names(question_part)
    if question_names & request_variables:
        return None

    # A name that is bound once, to a literal, has the same value in both parts if each part has the assignment.
    binding_counts = Counter(_iter_bound_names(statements))
    constants = {
        statement.target.name: statement
        for statement in state_part
        if isinstance(statement, nodes.Assign)
        and isinstance(statement.target, nodes.Name)
        and isinstance(statement.node, nodes.Const)
        and binding_counts[statement.target.name] == 1
    }
    if (state_names & question_names & binding_counts.keys()) - constants.keys():
        return None
    return state_part, [*constants.values(), *question_part]


def _iter_statements(template: nodes.Template) -> Iterator[nodes.Node]:
    """Yield the top-level statements. The parser merges adjacent text and expressions, which are separated again."""
    for statement in template.body:
        if isinstance(statement, nodes.Output):
            yield from (nodes.Output([child], lineno=child.lineno) for child in statement.nodes)
        else:
            yield statement


def _iter_nodes(statements: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    for statement in statements:
        yield statement
        yield from statement.find_all(nodes.Node)


def _find_names(statements: Iterable[nodes.Node]) -> set[str]:
    """Return every name that is read or bound."""
    return {node.name for node in _iter_nodes(statements) if isinstance(node, nodes.Name | nodes.NSRef | nodes.Macro)}


def _iter_bound_names(statements: Iterable[nodes.Node]) -> Iterator[str]:
    for node in _iter_nodes(statements):
        if isinstance(node, nodes.NSRef | nodes.Macro) or (isinstance(node, nodes.Name) and node.ctx != "load"):
            yield node.name


def _is_pure(node: nodes.Node) -> bool:
    match node:
        case nodes.Stmt():
            return isinstance(node, _SUPPORTED_STATEMENTS)
        case nodes.Name():
            return node.name not in _IMPURE_NAMES
        case nodes.Filter(name="map"):
            # Its first argument is the name of another filter.
            return node.dyn_args is None and all(
                isinstance(argument, nodes.Const) and argument.value not in ("map", "random")
                for argument in node.args[:1]
            )
        case nodes.Filter():
            return node.name != "random"
    return True
