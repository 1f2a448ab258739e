"""One module for each command. A handler imports the library inside its body, so that --help loads none of it."""

from launcher.cli.commands import (
    ami,
    attach,
    cancel,
    completion,
    export,
    infer,
    launch,
    logs,
    patch,
    plan,
    report,
    ssh,
    status,
    sweep,
    terminate,
)

_ABOUT_RUNS = (launch, plan, status, attach, logs, cancel, ssh, terminate)
COMMANDS = [module.COMMAND for module in (*_ABOUT_RUNS, sweep, infer, report, ami, export, patch, completion)]
"""In the order of --help."""
