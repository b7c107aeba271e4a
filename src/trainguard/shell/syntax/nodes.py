"""The tree that the parser builds."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from trainguard.engine.rule import Rule
from trainguard.model.settings import Origin


class ParseError(Exception):
    def __init__(self, cause: str, origin: Origin) -> None:
        super().__init__(cause)
        self.origin = origin


class Literal(NamedTuple):
    text: str
    quoted: bool


class Parameter(NamedTuple):
    """`${<prefix><name>[<subscript>]<operator><operands>}`"""

    name: str
    quoted: bool
    origin: Origin
    prefix: str = ""
    subscript: Parts | None = None
    operator: str = ""
    operands: tuple[Parts, ...] = ()


class Substitution(NamedTuple):
    """`$(...)`, or with `as_file`, `<(...)`."""

    body: Node
    quoted: bool
    origin: Origin
    as_file: bool = False


class Arithmetic(NamedTuple):
    """`$((...))` in a word, or `((...))` as a command."""

    expression: Parts
    quoted: bool
    origin: Origin


Parts: TypeAlias = "list[Literal | Parameter | Substitution | Arithmetic]"


class Assignment(NamedTuple):
    """An array's value is its `items`, each with its key if it has one."""

    name: str
    subscript: Parts | None
    append: bool
    value: Parts
    items: list[tuple[Parts | None, Parts]] | None
    origin: Origin


class Redirect(NamedTuple):
    """The target of a here-document is its body."""

    descriptor: str
    operator: str
    target: Parts


class Typo(NamedTuple):
    """A command that ends too early. `lost` is the first word of the line that it misses."""

    rule: Rule
    origin: Origin
    lost: str
    certain: bool


class Simple(NamedTuple):
    """`declared` holds the assignments that follow `export`, `local` and their like."""

    assignments: list[Assignment]
    words: list[Parts]
    declared: list[Assignment]
    redirects: list[Redirect]
    origin: Origin
    typo: Typo | None


class Block(NamedTuple):
    body: list[Node]


class Subshell(NamedTuple):
    body: Node
    background: bool = False


class Pipeline(NamedTuple):
    stages: list[Node]
    negated: bool


class Chain(NamedTuple):
    """`first && a || b`. Each link has True for `&&`."""

    first: Node
    links: list[tuple[bool, Node]]


class If(NamedTuple):
    branches: list[tuple[Node, Node]]
    otherwise: Node
    origin: Origin


class While(NamedTuple):
    """Also `until`, with a negated condition, and `for ((...))`, with a step."""

    condition: Node
    body: Node
    step: Node | None
    origin: Origin
    # Whether the condition is a constant, as in `while true`.
    endless: bool = False


class For(NamedTuple):
    name: str
    words: list[Parts]
    body: Node
    origin: Origin


class Case(NamedTuple):
    """Each arm has its patterns, its body and its terminator."""

    subject: Parts
    arms: list[tuple[list[Parts], Node, str]]
    origin: Origin


class Test(NamedTuple):
    """One test of `[[ ]]`. The `&&`, `||` and `!` around it are chains and pipelines."""

    operator: str
    operands: list[Parts]


class Function(NamedTuple):
    name: str
    body: Node


class Redirected(NamedTuple):
    body: Node
    redirects: list[Redirect]


Node: TypeAlias = (
    "Simple | Block | Subshell | Pipeline | Chain | If | While | For | Case | Test | Function"
    " | Redirected | Arithmetic"
)


def plain(word: Parts) -> str | None:
    """The text of a word that has no quotes and no expansions."""
    if len(word) == 1 and isinstance(word[0], Literal) and not word[0].quoted:
        return word[0].text
    return None
