"""Compiles prompt templates. The model file that supplies them is untrusted, so they run in Jinja's sandbox."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NoReturn

from jinja2 import nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from decisiond_worker.errors import ModelError
from decisiond_worker.prompts.content import to_json
from decisiond_worker.prompts.template_analysis import split_statements

Renderer = Callable[..., str]
JsonMemo = dict[tuple[int, str], tuple[object, str]]


class _GenerationBlocks(Extension):
    """Chat templates mark the assistant's text with `{% generation %}`, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@pass_context
def _render_json(context: Context, value: object, **options: Any) -> str:
    memo: JsonMemo = context.get("json_memo", {})
    key = id(value), repr(options)
    if key not in memo:
        # The memo holds a reference to `value`, so that its id cannot be reused.
        memo[key] = value, to_json(value, **options)
    return memo[key][1]


def _raise_exception(message: str) -> NoReturn:
    raise ModelError(message)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
)
_environment.filters["tojson"] = _render_json
_environment.globals.update(
    raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now(UTC).strftime(pattern)
)


@dataclass(frozen=True, slots=True)
class SplitTemplate:
    """The whole template's output is `render_state_part(...) + render_question_part(...)`."""

    render_state_part: Renderer
    render_question_part: Renderer


def compile_template(source: str, **constants: object) -> Renderer:
    """Renders that are passed the same `json_memo` serialize each object only once."""
    return _create_renderer(source, constants)


def compile_split_template(
    source: str, request_variables: Set[str], question_variables: Set[str], **constants: object
) -> SplitTemplate | None:
    """Return None if the two parts cannot be proved independent. `compile_template` must accept `source`."""
    parts = split_statements(_environment.parse(source), request_variables, question_variables)
    if parts is None:
        return None
    trees = (nodes.Template(statements, lineno=1) for statements in parts)
    return SplitTemplate(*(_create_renderer(tree, constants) for tree in trees))


def _create_renderer(source: str | nodes.Template, constants: dict[str, object]) -> Renderer:
    if isinstance(source, nodes.Template):
        source.set_environment(_environment)
    try:
        template = _environment.from_string(source)
    except Exception as error:
        raise ModelError(f"the file's template is not valid: {error}") from error
    # Each render iterates over the globals twice, which is slow for Jinja's default ChainMap.
    template.globals = {**_environment.globals, **constants}

    def render(**variables: object) -> str:
        try:
            return template.render(variables)
        except Exception as error:
            raise ModelError(f"the file's template failed: {type(error).__name__}: {error}") from error

    return render
