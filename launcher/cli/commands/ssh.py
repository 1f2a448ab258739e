import os
import shlex
import signal
from contextlib import closing
from dataclasses import asdict

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import SettingsError, command_hint


def add_flags(parser: Parser) -> None:
    parser.add_run_flags("run_or_node")
    help = "such as ps/0 (default: worker/0, or all for a command)"
    parser.add_argument("node", nargs="?", metavar="NODE", help=help)
    parser.remainder = ("words", "A command goes after --")


@command("ssh RUN [NODE] [FLAGS] [-- COMMAND]", "open a shell on a node, or run a command on one or all", add_flags)
def ssh(arguments: Arguments, console: Console) -> int:
    from launcher.api import exec
    from launcher.cli import terminal

    run, node_name, words = arguments.options.run_or_node, arguments.options.node, arguments.options.words
    if node_name is None and "/" in (run or ""):  # A setting names the run.
        run, node_name = None, run
    arguments = arguments.with_positional("run", run).with_run_of_job(must_be_latest=False)
    run = arguments.required_run()
    if not words:
        node_name = node_name or "worker/0"
    provider, nodes = exec.find_nodes(run, node_name, arguments.settings, console.progress(quiet=arguments.quiet))
    not_running = exec.not_running(nodes)
    if not_running and not any(node.state == "running" for node in nodes):
        raise not_running
    if not words:
        if console.as_json or not (os.isatty(terminal.STDIN) and os.isatty(terminal.STDOUT)):
            why = "has no output for --json" if console.as_json else "needs a terminal"
            raise SettingsError(f"A shell {why}. To run a command: {command_hint('ssh', run, '--', 'uptime')}")
        with closing(provider.shell(nodes[0])) as shell:
            return terminal.interact(shell)

    command = words[0] if len(words) == 1 else shlex.join(words)
    if console.as_json:
        stdin = terminal.read_input() if node_name else ()
        outputs = exec.run_on(provider, nodes, command, lambda started: exec.capture(started, stdin))
        console.result(list(map(asdict, outputs)), None)
        exit_codes = [output.exit_code for output in outputs]
    else:
        show = terminal.pass_through if node_name else terminal.prefix_lines
        try:
            exit_codes = exec.run_on(provider, nodes, command, show)
        except BrokenPipeError:  # As in `launcher ssh RUN -- yes | head`.
            return 128 + signal.SIGPIPE
    if not_running:
        raise not_running
    return next(filter(None, exit_codes), 0)
