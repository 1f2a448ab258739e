"""Parse YAML as people type it. What YAML would silently take out of a value is refused."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from launcher.errors import SettingsError

MAX_DEPTH = 8
STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
COMMENT = re.compile(r"[ \t]+#.*")
QUOTE_IT = "Quote the value, as in '!text'."


class Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """Allow tabs wherever YAML does. PyYAML allows none."""
        scanner: Any = super()
        scanner.scan_to_next_token()
        while scanner.peek() == "\t":
            mark = scanner.get_mark()
            while scanner.peek() in " \t":
                scanner.forward()
            if self.allow_simple_key and not self.flow_level and scanner.peek() not in "#\r\n\0":
                raise yaml.MarkedYAMLError(problem="a tab cannot indent a line, so use spaces", problem_mark=mark)
            scanner.scan_to_next_token()


def compose_nodes(path: object, content: bytes) -> Any:
    """Return the root node, or raise an error that names the line."""
    try:
        _check_events(path, yaml.parse(content, Loader))
        return yaml.compose(content, Loader)
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise SettingsError(f"{path}, line {line}: {error.reason}. Save the file as UTF-8 text.") from error
    except yaml.MarkedYAMLError as error:
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_syntax_in_value = any(word in f"{error.problem}{began}" for word in ("alias", "anchor", "tag", "any token"))
        advice = f" {QUOTE_IT}" if is_syntax_in_value or "mapping values" in str(error.problem) else ""
        if r"'\t'" in str(error.problem):
            advice = " Use spaces there, and no tab."
        raise SettingsError(f"{path}, line {line}: not valid YAML: {error.problem}{began}.{advice}") from error


def _is_cut_within_quotes(scalar: Any) -> bool:
    """Return whether it is such as `echo "a #1"`. Quotes that do not open a value mean nothing to YAML."""
    comment = None if scalar.style else COMMENT.match(scalar.end_mark.buffer, scalar.end_mark.pointer)
    return any(scalar.value.count(quote) % 2 and quote in comment[0] for quote in "'\"") if comment else False


def _check_events(path: object, events: Iterable[Any]) -> None:
    depth = 0
    unused_anchors: dict[str | None, str] = {}
    for event in events:
        origin = f"{path}, line {event.start_mark.line + 1}"
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise SettingsError(f"{origin}: nested deeper than {MAX_DEPTH} levels.")
        if getattr(event, "tag", None) not in (None, *STANDARD_TAGS):
            raise SettingsError(f"{origin}: YAML takes a leading ! for a tag, and would drop it. {QUOTE_IT}")
        if isinstance(event, yaml.ScalarEvent) and _is_cut_within_quotes(event):
            raise SettingsError(f"{origin}: YAML takes this # for a comment, and would drop the rest. {QUOTE_IT}")
        if isinstance(event, yaml.AliasEvent):
            unused_anchors.pop(event.anchor, None)
        elif isinstance(event, yaml.ScalarEvent) and event.anchor:
            unused_anchors[event.anchor] = origin
    for origin in unused_anchors.values():
        raise SettingsError(f"{origin}: YAML takes a leading & for an anchor, and would drop that word. {QUOTE_IT}")
