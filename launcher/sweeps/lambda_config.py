"""The `config_*.sh` files of Lambda's benchmark scripts. They are parsed, and never run."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import SettingsError
from launcher.reporting.bare_logs import read_text
from launcher.settings.sources import Given, Layer, did_you_mean
from launcher.sweeps.matrix import Matrix

CHOICES = {
    "RUN_MODE": ("train", "inference"),
    "PRECISION": ("fp32", "fp16"),
    "DATA_MODE": ("syn", "real"),
    "VARIABLE_UPDATE": ("replicated", "parameter_server", "independent"),
    "MODELS": (),
}
"""In the order of Lambda's loops. A key that is missing has its first choice."""
ASSIGNMENT = re.compile(
    r"""(?m)^([ \t]*)(?:export +)?(\w+)([ \t]*\+?)=("[^"]*"|'[^']*'|\([^)]*\)|[^\s;]*)(?=([^\n]*))"""
)
REAL_DATA = "~/imagenet_mini"


def read_lambda_config(path: Path, data_dir: str | None) -> Matrix:
    values: dict[str, list[Given]] = {}
    common = {"num_batches": Given(100, ""), "batch_size": Given("auto", ""), "num_ps": Given(0, "")}
    for key, appends, words, origin in _assignments(path):
        if not appends:
            values.pop(key, None)
        values.setdefault(key, []).extend(Given(word, origin) for word in words.split())
    if not values.get("MODELS"):
        raise SettingsError(f'{path} names no model. It needs a line such as MODELS="resnet50 vgg16".')
    axes = []
    for key, choices in CHOICES.items():
        given = values.get(key) or [Given(choices[0], "")]
        for word, origin in given:
            if choices and word not in choices:
                hint = did_you_mean(word.lower(), choices) or f" Its values: {', '.join(choices)}."
                raise SettingsError(f"{origin}: {key} cannot be {word!r}.{hint}")
        axes.append([cell for value in given for cell in _cells(key, value, data_dir or REAL_DATA)])
    return Matrix(common=common, axes=axes, options={"repeats": Given(3, "")}, is_lambda_config=True)


def _assignments(path: Path) -> Iterator[tuple[str, bool, str, str]]:
    """Yield each assignment to one of the five keys: the key, whether it appends, the value and the origin."""
    try:
        text = read_text(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    seen = set()
    for found in ASSIGNMENT.finditer(text):
        indent, key, adds, value, rest = found.groups()
        origin = f"{path}, line {text.count(chr(10), 0, found.start()) + 1}"
        if key.startswith("TF_"):
            raise SettingsError(
                f"{origin}: the file is not run, so {key} would not reach the benchmark. "
                f"Take it out, and pass --env={key}=VALUE."
            )
        if key not in CHOICES:
            if hint := difflib.get_close_matches(key.upper(), CHOICES, n=1, cutoff=0.85):
                raise SettingsError(f"{origin}: there is no key {key}. Did you mean {hint[0]}?")
            continue
        is_plain = not (re.search("[$`]", value) or (indent and key in seen)) and re.fullmatch(r"[\s;]*(#.*)?", rest)
        if not (is_plain and adds in ("", "+")):
            raise SettingsError(
                f'{origin}: the file is not run, so {key} must be set once, to plain words: {key}="a b"'
            )
        seen.add(key)
        yield key, bool(adds), value.replace("\\\n", "").strip("\"'()"), origin


def _cells(key: str, given: Given, data_dir: str) -> list[Layer]:
    if key == "DATA_MODE":
        choices = [(None, False)] if given.value == "syn" else [(data_dir, True), (data_dir, False)]
        return [{"data_dir": Given(folder, ""), "distortions": Given(distorts, "")} for folder, distorts in choices]
    if key == "RUN_MODE":
        return [{"forward_only": Given(given.value == "inference", "")}]
    return [{"model" if key == "MODELS" else key.lower(): given}]
