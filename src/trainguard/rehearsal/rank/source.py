"""Rewrites the loops of the user's code as it is loaded, so that they can be ended early.

`for x in items` becomes `for x in _trainguard.iterate(items, site)`, and a `while` loop becomes a
`for` loop that tests its condition. No file is changed, and line numbers stay as they are.
"""

from __future__ import annotations

import ast
import importlib.machinery
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from trainguard.rehearsal.rank.frames import is_user_code
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.result import Place

# The name of the built-in through which rewritten code reaches `loops`.
HELPER = "_trainguard"
# What the program may do later, in a part that a short run does not reach.
TOPICS = {
    "catches_out_of_memory": r"OutOfMemory|out of memory|find_executable_batch_size",
    "averages_parameters": (
        r"(?i)(all_?reduce|broadcast)\(\s*(p|w|v|param|weight|flat|delta)\w*\b(?!\.grad)"
        r"|(average|sync)\w*(param|model|weight)|local_?sgd|averager|diloco"
    ),
    "communicates": r"all_?reduce|all_?gather|broadcast|\.reduce\(|send\(",
    "adds_parameters": r"add_param_group",
    "reads_arrays": r"memmap\(|fromfile\(|np\.load\(|numpy\.load\(",
}


class Site(NamedTuple):
    place: Place
    can_break: bool
    is_endless: bool = False


sites: list[Site] = []


def _within(nodes: Iterable[ast.AST], *, nested_loops: bool) -> Iterator[ast.AST]:
    """Yield the nodes that run in the same function."""
    for node in nodes:
        yield node
        is_loop = isinstance(node, (ast.For, ast.While))
        is_scope = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))
        if not is_scope and (nested_loops or not is_loop):
            yield from _within(ast.iter_child_nodes(node), nested_loops=nested_loops)


def _helper(name: str, context: ast.expr_context) -> ast.Attribute:
    return ast.Attribute(ast.Name(HELPER, ast.Load()), name, context)


def _call(name: str, like: ast.AST, *args: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(_helper(name, ast.Load()), list(args), []), like)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = path

    def _site(self, line: int, can_break: bool = False, is_endless: bool = False) -> ast.Constant:
        sites.append(Site(Place(self._path, line), can_break, is_endless and not can_break))
        return ast.Constant(len(sites) - 1)

    def _loop_site(self, loop: ast.For | ast.While, is_endless: bool = False) -> ast.expr | None:
        nodes = list(_within(loop.body, nested_loops=True))
        kinds = {type(node) for node in nodes}
        stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        if any("opt" in getattr(node, "id", getattr(node, "attr", "")) for node in stored):
            rank.report.traits.add("adds_parameters")  # A later stage makes another optimizer.
        # A generator that ends early would surprise whoever calls next() on it.
        if ast.Call not in kinds or kinds & {ast.Yield, ast.YieldFrom}:
            return None
        own = (isinstance(node, ast.Break) for node in _within(loop.body, nested_loops=False))
        return self._site(loop.lineno, ast.Return in kinds or any(own), is_endless)

    def visit_For(self, node: ast.For) -> ast.AST:
        if site := self._loop_site(node):
            node.iter = _call("iterate", node.iter, node.iter, site)
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        site = not node.orelse and self._loop_site(node, isinstance(node.test, ast.Constant))
        self.generic_visit(node)
        if not site:
            return node
        test = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        body = [ast.copy_location(test, node.test), *node.body]
        loop = ast.For(_helper("unused", ast.Store()), _call("repeat", node.test, site), body, [])
        return ast.copy_location(loop, node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        first = node.generators[0]
        if not first.is_async and any(isinstance(each, ast.Call) for each in ast.walk(node.elt)):
            first.iter = _call("iterate", first.iter, first.iter, self._site(node.lineno))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Rewrite `step % period == 0`, so that rare work can be brought forward."""
        self.generic_visit(node)
        right = node.comparators[0]
        if isinstance(right, ast.Constant) and right.value == 0:
            node.left = self._periodic(node.left)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        """Do the same for `not step % period`."""
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = self._periodic(node.operand)
        return node

    def _periodic(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return _call("remainder", node, node.left, node.right, self._site(node.lineno))
        return node


def rewrite(tree: ast.Module, path: str, flags: int = 0) -> CodeType:
    tree = ast.fix_missing_locations(_Rewriter(path).visit(tree))
    code: CodeType = compile(tree, path, "exec", flags, dont_inherit=True)
    return code


def compile_user_code(source: bytes, path: str) -> CodeType:
    text = source.decode(errors="replace")
    rank.report.traits.update(name for name, words in TOPICS.items() if re.search(words, text))
    return rewrite(ast.parse(source, path), path)


def install() -> None:
    @wrap(importlib.machinery.SourceFileLoader, "get_code")
    def _(original: Any, self: Any, name: str) -> Any:
        path = self.get_filename(name)
        if not is_user_code(name, path):
            return original(self, name)
        return compile_user_code(self.get_data(path), path)
