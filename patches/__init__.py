"""Rules that fix old tf_cnn_benchmarks sources so that they run under both Python 2 and Python 3."""

import ast
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterable

from .rules import RULES, Edit

# A file without any of these words needs no rule, and need not even be Python 3 syntax.
SUSPECT = re.compile(rb"\.copy\(\)|xrange|\.(keys|values|items)\(\)|[Pp]ickle")


def fix(source: bytes, name: str) -> tuple[bytes, list[str]]:
    """Return the fixed source and the names of the rules that changed it. Raises SyntaxError."""
    applied = []
    if SUSPECT.search(source) or name.endswith("variable_mgr.py"):
        tree = _compile(source, name)
        for rule_name, rule in RULES.items():
            if edits := list(rule(tree)):
                source = _apply(edits, source)
                tree = _compile(source, name)
                applied.append(rule_name)
    return source, applied


def _compile(source: bytes, name: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old code has string escapes that are deprecated now.
        try:
            # Decoded here, because the syntax tree counts columns in UTF-8 bytes.
            tree = ast.parse(source.decode("utf-8-sig"), name)
        except ValueError as error:
            raise SyntaxError(str(error)) from error
        compile(tree, name, "exec", dont_inherit=True)
    return tree


def _apply(edits: Iterable[Edit], source: bytes) -> bytes:
    """Change only the bytes that the edits name, so that layout, comments and line endings stay."""
    starts = [len(BOM_UTF8) if source.startswith(BOM_UTF8) else 0]
    starts += [newline.end() for newline in re.finditer(rb"\r\n|\r|\n", source)]
    for edit in sorted(edits, reverse=True):
        start, end = (starts[line - 1] + column for line, column in (edit.start, edit.end))
        source = source[:start] + edit.text.encode() + source[end:]
    return source
