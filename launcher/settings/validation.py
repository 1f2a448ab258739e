"""Turn the raw values of settings into their declared types."""

from functools import cache
from typing import Annotated, Any, Literal

from launcher.errors import SettingsError
from launcher.settings import sources
from launcher.settings.declaration import Declaration, Schema
from launcher.settings.sources import Layer


def validate(schema: Schema, given: Layer) -> dict[str, Any]:
    """Return the typed values, or raise one error that names every wrong value."""
    import pydantic  # It loads slowly, and --help does not need it.

    values, problems = {}, []
    for name, (value, origin) in given.items():
        value = sources.as_text(value)
        try:
            raw = sources.as_list(schema[name], value) if schema[name].is_list else value
            values[name] = _validator(schema[name]).validate_python(raw)
        except ValueError as error:
            reason = str(error)
            if isinstance(error, pydantic.ValidationError):
                detail = error.errors()[0]
                reason = detail["msg"].replace("Input should", "it should")
                if detail["type"] == "string_pattern_mismatch":
                    reason = "use up to 64 letters, digits, '-', '_' and '.', starting with a letter or digit"
            shown = "that" if schema[name].secret else repr(value)
            problems.append(f"{name} cannot be {shown}{f' ({origin})' if origin else ''}: {reason}.")
    if problems:
        raise SettingsError("\n".join(problems))
    return values


@cache
def _validator(declared: Declaration) -> Any:
    import pydantic

    limits = dict(declared.limits)
    if declared.type in (float, float | None):
        limits["allow_inf_nan"] = False
    elif declared.type in (str, str | None):
        limits["min_length"] = 1
    annotation: Any = Annotated[declared.type, pydantic.Field(**limits)]
    if declared.type == int | Literal["auto"] | None:  # Its limits are for the number alone.
        annotation = Annotated[int, pydantic.Field(**limits)] | Literal["auto"]
    return pydantic.TypeAdapter(annotation)
