"""Read the scripts that settings name and make their paths absolute, so that they mean the same after `attach`."""

from pathlib import Path
from typing import Any

from launcher.errors import Problems
from launcher.planning import transfers
from launcher.planning.load import schema
from launcher.settings.groups import Settings


def with_local_files(settings: Settings, problems: Problems) -> Settings:
    job, resolved = settings.job, dict[str, Any]()
    # Local tasks start in their node's folder, but the user's relative paths start here.
    is_local = settings.node_kind == "this computer"
    for name, value in settings.changed().items():
        with problems.noted():
            if (kind := schema()[name].path) == "script":
                resolved[name] = read_scripts(name, value)
            elif kind == "data":
                resolved[name] = transfers.local_data(value)
            elif is_local and (kind == "on_node" or (name == "python" and "/" in value)) and Path(value).exists():
                resolved[name] = str(Path(value).absolute())
    with problems.noted():
        resolved["output"] = transfers.local_output(job)
    with problems.noted():
        resolved["resume"] = transfers.local_resume(job)
    return settings.replace(**resolved)


def read_scripts(name: str, value: Any) -> Any:
    """Return the setting's value with the content of each script file in place of its path."""
    if isinstance(value, tuple):
        return tuple(transfers.script_text(name, text) for text in value)
    return value and transfers.script_text(name, value)
