"""One module for each command. A handler imports the library inside its body, so that --help loads none of it."""

from importlib import import_module

_ABOUT_RUNS = ("launch", "plan", "check", "status", "history", "attach", "logs", "stacks", "cancel", "ssh", "terminate")
_OTHERS = ("sweep", "recommend", "infer", "report", "ami", "export", "patch", "completion")
COMMANDS = [getattr(import_module(f"{__name__}.{name}"), name) for name in (*_ABOUT_RUNS, *_OTHERS)]
"""In the order of --help. Each module has a Command of its own name."""
