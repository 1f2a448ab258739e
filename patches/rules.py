"""Each rule finds one defect in a syntax tree and yields the edits that fix it. Fixed code has none."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeGuard

Position = tuple[int, int]


class Edit(NamedTuple):
    start: Position
    end: Position
    text: str


def list_copy(tree: ast.Module) -> Iterator[Edit]:
    """`set(x.copy())` fails on Python 2 when x is a list, and `set` copies anyway."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                func=ast.Name(id="set"),
                args=[ast.Call(func=ast.Attribute(value=ast.Name() as copied, attr="copy"), args=[]) as call],
            ):
                yield _replace(call, copied.id)


def xrange(tree: ast.Module) -> Iterator[Edit]:
    """Python 3 has no `xrange`, unless the file imports or defines one."""
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "xrange"]
    imported = any(
        isinstance(node, ast.alias | ast.FunctionDef) and (getattr(node, "asname", None) or node.name) == "xrange"
        for node in ast.walk(tree)
    )
    if not imported and all(isinstance(use.ctx, ast.Load) for use in uses):
        yield from (_replace(use, "range") for use in uses)


def dict_view_indexing(tree: ast.Module) -> Iterator[Edit]:
    """On Python 3, `d.values()` cannot be indexed, directly or through a variable."""
    views = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and _is_dict_view(node.value):
            views.add(node.value)
        elif isinstance(node, ast.FunctionDef):
            views.update(_indexed_through_a_name(node, ast.walk(node)))
    views.update(_indexed_through_a_name(tree, tree.body))
    for view in views:
        yield Edit(_start(view), _start(view), "list(")
        yield Edit(_end(view), _end(view), ")")


def pickle_as_text(tree: ast.Module) -> Iterator[Edit]:
    """Python 3 reads pickles as bytes, and needs latin1 to get Python 2's string keys and arrays."""
    for node in ast.walk(tree):
        match node:
            case ast.With(
                items=[ast.withitem(context_expr=ast.Call() as opening, optional_vars=ast.Name(id=name))]
            ) if loads := [call for call in ast.walk(node) if _loads_pickle_from(call, name)]:
                if binary := _opened_as_binary(opening):
                    yield binary
                    for file in (load.args[0] for load in loads):
                        yield Edit(_end(file), _end(file), ", **({} if str is bytes else {'encoding': 'latin1'})")


def cpickle(tree: ast.Module) -> Iterator[Edit]:
    """Python 3 has no `cPickle`."""
    for node in tree.body:
        match node:
            case ast.Import(names=[ast.alias(name="cPickle", asname=alias)]):
                yield _replace(node, f"import pickle as {alias or 'cPickle'}")


RULES: dict[str, Callable[[ast.Module], Iterator[Edit]]] = {
    "list.copy()": list_copy,
    "xrange": xrange,
    "indexed dict view": dict_view_indexing,
    "pickle opened as text": pickle_as_text,
    "cPickle": cpickle,
}


def _is_dict_view(node: ast.AST) -> TypeGuard[ast.Call]:
    match node:
        case ast.Call(func=ast.Attribute(attr="keys" | "values" | "items"), args=[], keywords=[]):
            return True
    return False


def _indexed_through_a_name(scope: ast.AST, statements: Iterable[ast.AST]) -> Iterator[ast.Call]:
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if _is_dict_view(value):
                indexed = (node.value for node in ast.walk(scope) if isinstance(node, ast.Subscript))
                if any(isinstance(target, ast.Name) and target.id == name for target in indexed):
                    yield value


def _loads_pickle_from(node: ast.AST, file: str) -> TypeGuard[ast.Call]:
    match node:
        case ast.Call(
            func=ast.Attribute(value=ast.Name(id="pickle" | "cPickle"), attr="load"),
            args=[ast.Name(id=name)],
            keywords=[],
        ):
            return name == file
    return False


def _opened_as_binary(opening: ast.Call) -> Edit | None:
    """Return the edit that turns a call like `open(path, 'r')` binary, if it opens as text."""
    match opening:
        case ast.Call(args=[_, ast.Constant(value="r" | "rt") as mode]):
            return _replace(mode, "'rb'")
        case ast.Call(func=ast.Name(id="open") | ast.Attribute(attr="Open" | "GFile"), args=[path], keywords=[]):
            return Edit(_end(path), _end(path), ", 'rb'")
    return None


def _start(node: ast.expr | ast.stmt) -> Position:
    return node.lineno, node.col_offset


def _end(node: ast.expr | ast.stmt) -> Position:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return node.end_lineno, node.end_col_offset


def _replace(node: ast.expr | ast.stmt, text: str) -> Edit:
    return Edit(_start(node), _end(node), text)
