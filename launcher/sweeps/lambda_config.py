"""Read a `config_*.sh` of Lambda's scripts. It is parsed and never run, so what only a shell could tell is refused."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import SettingsError
from launcher.settings.sources import Given, Layer, did_you_mean
from launcher.text_files import decode

KEYS = {
    "RUN_MODE": ("train", "inference"),
    "PRECISION": ("fp32", "fp16"),
    "DATA_MODE": ("syn", "real"),
    "VARIABLE_UPDATE": ("replicated", "parameter_server", "independent"),
    "MODELS": (),
}
"""In the order of Lambda's loops. A key that is missing has its first choice."""
COMMON = {"num_batches": Given(100, ""), "batch_size": Given("auto", ""), "num_ps": Given(0, "")}
REPEATS = 3
DATA_DIR = "~/imagenet_mini"
STATEMENT = re.compile(
    r"""(?P<before>&&|\|\||[|&(){}]|)\s*(?P<text>(?:"(?:[^"\\]|\\.)*"|'[^']*'|[=$]\([^)]*\)|\$\{[^}]*\}|\\.|(?<=\S)\#"""
    r"""|[^\n;&|(){}#])*)(?:\#[^\n]*)?[\n;]?""",
    re.DOTALL,
)
"""One simple command, with the operator before it and without its comment."""
ASSIGNMENT = re.compile(r"(?s)(?:(?:export|readonly|declare|typeset)\s+(?:-[xrag]+\s+)*)?(\w+)(\s*\+?)=(.*)")
PLAIN_VALUE = re.compile(r""" "[^"$`]*" | '[^']*' | \([^)$`#]*\) | [^\s"'$`]* """, re.VERBOSE)
OPENS, CLOSES = ("if", "case", "for", "while", "until", "select"), ("fi", "esac", "done")


def read_axes(path: Path, data_dir: str | None) -> list[list[Layer]]:
    values = _assignments(path)
    if not values.get("MODELS"):
        raise SettingsError(f'{path} names no model. It needs a line such as MODELS="resnet50 vgg16".')
    axes = []
    for key, choices in KEYS.items():
        given = values.get(key) or [Given(choices[0], "")]
        for word, origin in given:
            if choices and word not in choices:
                hint = did_you_mean(word.lower(), choices) or f" Its values: {', '.join(choices)}."
                raise SettingsError(f"{origin}: {key} cannot be {word!r}.{hint}")
        axes.append([cell for value in given for cell in _cells(key, value, data_dir or DATA_DIR)])
    return axes


def _assignments(path: Path) -> dict[str, list[Given]]:
    """Return the words that the file assigns to each of Lambda's keys."""
    values: dict[str, list[Given]] = {}
    for statement, origin, is_conditional in _statements(path):
        not_run = f"{origin}: the file is not run, so"
        if re.match(r"(source|\.)\s", statement):
            raise SettingsError(f"{not_run} it cannot read another file. Copy that file's lines into it.")
        if re.search(r"""(?<!<)<<-? *["'\\]?[A-Za-z_]""", statement):
            raise SettingsError(f"{not_run} it cannot have a here-document. Start each line of a comment with #.")
        if re.match(r"(exit|return)\b(?!=)", statement) and not is_conditional:
            break
        found = ASSIGNMENT.fullmatch(statement)
        key, adds, value = found.groups() if found else ("", "", "")
        if key.startswith("TF_"):
            raise SettingsError(
                f"{not_run} {key} would not reach the benchmark. Take it out, and pass --env={key}=VALUE."
            )
        if key not in KEYS:
            if changed := re.search(rf"(?:unset|read)\s.*\b({'|'.join(KEYS)})\b|\b({'|'.join(KEYS)})[+:]?=", statement):
                key = changed[1] or changed[2]
                raise SettingsError(f'{not_run} {key} must be set on a line of its own, to plain words: {key}="a b"')
            if hint := difflib.get_close_matches(key.upper(), KEYS, n=1, cutoff=0.85):
                raise SettingsError(f"{origin}: there is no key {key}. Did you mean {hint[0]}?")
            continue
        if is_conditional:
            raise SettingsError(f"{not_run} {key} cannot be set under a condition, in a loop or in a function.")
        if not (PLAIN_VALUE.fullmatch(value) and adds in ("", "+")):
            raise SettingsError(f'{not_run} {key} must be set to plain words: {key}="a b"')
        words = [Given(word.strip("\"'"), origin) for word in value.replace("\\\n", "").strip("\"'()").split()]
        values[key] = values.get(key, []) + words if adds else words
    return values


def _statements(path: Path) -> Iterator[tuple[str, str, bool]]:
    """Yield each simple command with its origin, and whether a shell might not run it exactly once."""
    try:
        text = re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    depth = braces = 0
    for found in STATEMENT.finditer(text):
        statement = re.sub(r"^(then|else|do)\s+", "", found["text"].strip())
        first_word = "".join(statement.split()[:1])
        if found["before"] and not depth:  # A pattern of `case` has only a closing bracket.
            braces += (found["before"] in "({") - (found["before"] in ")}")
        depth += (first_word in OPENS) - (first_word in CLOSES)
        if statement:
            origin = f"{path}, line {text.count(chr(10), 0, found.start('text')) + 1}"
            yield statement, origin, bool(depth or braces or found["before"] in ("&&", "||", "|"))


def _cells(key: str, given: Given, data_dir: str) -> list[Layer]:
    if key == "DATA_MODE":
        choices = [(None, False)] if given.value == "syn" else [(data_dir, True), (data_dir, False)]
        return [{"data_dir": Given(folder, ""), "distortions": Given(distorts, "")} for folder, distorts in choices]
    if key == "RUN_MODE":
        return [{"forward_only": Given(given.value == "inference", "")}]
    return [{"model" if key == "MODELS" else key.lower(): given}]
