"""Keep credentials in URLs, and the values of `env`, out of the text that is stored or shown."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

Variables = Sequence[tuple[str, str]]

MASK = "***"
FREE_TEXT = (
    *("command", "params", "setup", "activate"),
    *("workload_args", "extra_script", "benchmarks_repo", "server_command"),
)
"""The settings in which the values of `env` are masked. The launcher itself has to read the others back."""

_REFERENCE = r"\$\{?\w+\}?"
_USER_INFO = re.compile(
    rf"""(?<![\w+.-])(?P<scheme>[\w+.-]+)://
    (?P<user>[^\s/:?\#'"]*)
    (?::(?!(?:\d+|{_REFERENCE})[/,;?'"])(?P<password>[^\s/]*|[^\s@]*))?  # Not a port.
    @(?!sha256:)""",
    re.VERBOSE,
)
_QUERY_SECRET = re.compile(
    r"""([?&](?:[\w-]*(?:token|signature|credential|secret|password|api[_-]?key)|sig)=)(?!\$)[^\s&#'";|)]+""",
    re.IGNORECASE,
)
_MASKED_VARIABLE = r"<\w+#[0-9a-f]{4}>"
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE|KEY|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|"
    r"(API|ACCESS|SECRET|PRIVATE|LICEN[CS]E|SSH|WANDB|HF|OPENAI)_?KEY(_ID)?|(DB|SMTP)_PASS)$",
    re.IGNORECASE,
)
_MODEL_TOKEN = re.compile(r"(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|PER|MAX|NEW)_TOKEN$", re.IGNORECASE)
_ORDINARY_VALUE = re.compile(r"[\d.,]{1,11}|[a-z]{1,11}|[A-Z]{1,11}|~?/[\w./-]*")
"""A number, a word or a path."""


def mask(text: str, env: Variables = ()) -> str:
    """Return the text without credentials. A reference such as $TOKEN stays."""
    if patterns := {_pattern(name, value): (name, value) for name, value in env if _may_be_secret(name, value)}:
        marks = {value: f"<{name}#{value_digest(value)}>" for name, value in patterns.values()}
        longest_first = sorted(patterns, key=lambda pattern: -len(patterns[pattern][1]))
        text = re.sub("|".join([_MASKED_VARIABLE, *longest_first]), lambda found: marks.get(found[0], found[0]), text)
    if "://" not in text:
        return text
    return _QUERY_SECRET.sub(rf"\1{MASK}", _USER_INFO.sub(_mask_user_info, text))


def mask_all(value: Any, env: Variables = ()) -> Any:
    """Return the value with every text in it masked, at any depth of lists and mappings."""
    if isinstance(value, str):
        return mask(value, env)
    if isinstance(value, dict):
        return {key: mask_all(item, env) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(mask_all(item, env) for item in value)
    return value


def mask_settings(values: Mapping[str, Any], env: Variables = ()) -> dict[str, Any]:
    return {name: value and mask_all(value, env if name in FREE_TEXT else ()) for name, value in values.items()}


def masked_names(values: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings from which something has been masked, and which therefore cannot be run."""
    masks = rf"://{re.escape(MASK)}@|[?&][\w-]+={re.escape(MASK)}|{_MASKED_VARIABLE}"
    return [name for name, value in values.items() if re.search(masks, str(value))]


def names_with_secrets(values: Mapping[str, Any], env: Variables = ()) -> list[str]:
    """Return the names of the settings that masking would change."""
    return [name for name, masked in mask_settings(values, env).items() if masked != values[name]]


def is_credential(name: str) -> bool:
    """Return whether a variable of this name only grants access. It is stricter than what is masked."""
    return bool(_CREDENTIAL_NAME.search(name)) and not _MODEL_TOKEN.search(name)


def value_digest(value: str) -> str:
    """Return a digest that keeps jobs with different values apart, and is too short to confirm a guess."""
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:4]


def _mask_user_info(found: re.Match[str]) -> str:
    # Over HTTP a token often stands where the user's name would. In ssh://git@host that is only a name.
    is_web = re.search("https?|ftp", found["scheme"], re.IGNORECASE)
    secret = found["password"] or (found["user"] if is_web else "")
    if not secret or re.fullmatch(_REFERENCE, secret.strip("\"'")):
        return found[0]
    return f"{found['scheme']}://{MASK}@"


def _may_be_secret(name: str, value: str) -> bool:
    """Return whether to mask a variable's value. Masking the 1 of DEBUG=1 would only garble the text."""
    if _SECRET_NAME.search(name):
        return len(value) >= 4 and value.lower() not in ("true", "false", "none", "auto")
    return len(value) >= 8 and not _ORDINARY_VALUE.fullmatch(value)


def _pattern(name: str, value: str) -> str:
    """Return a pattern for the value. A short one counts only where it is not a part of a longer word."""
    is_short = len(value) < (8 if _SECRET_NAME.search(name) else 12)
    return rf"(?<!\w){re.escape(value)}(?!\w)" if is_short else re.escape(value)
