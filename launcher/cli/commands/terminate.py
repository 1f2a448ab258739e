from dataclasses import asdict

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import INTERRUPTED_EXIT_CODE
from launcher.types import plural


def add_flags(parser: Parser) -> None:
    parser.add_run_flags()
    key_help = "EC2 key pair (default without a run: $LIMIT_TO_KEY, else $KEY_NAME)"
    parser.add_settings(["key_name"], "Settings", {"key_name": key_help})
    parser.add_switch("dry_run", "only list the nodes")
    parser.add_switch("force", "end nodes even if they hold output that was not downloaded")
    parser.add_switch("all_owners", "also end other owners' nodes")
    parser.add_switch("include_untagged", "also end instances with that key which the launcher did not start")


@command("terminate [RUN] [FLAGS]", "end the nodes of a run, of a key pair, or of both", add_flags)
def terminate(arguments: Arguments, console: Console) -> int:
    from launcher.api.terminate import plan_teardown
    from launcher.display.summaries import list_nodes

    arguments = arguments.with_run_of_job().without_bad_config(console, needs_saved_location=True)
    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    teardown = plan_teardown(
        arguments.settings, report, all_owners=options.all_owners, include_untagged=options.include_untagged
    )
    found, nodes = teardown.found, teardown.nodes
    wanted = " and ".join(f"{kind} {name}" for kind, name in [("run", found.run), ("key", found.key_name)] if name)
    count = plural(len(nodes), "node")
    nothing = f"There are no nodes to terminate for {wanted} {found.where}."
    if options.dry_run:
        found.raise_errors()
        console.result(list(map(asdict, nodes)), f"Would terminate {count}:\n{list_nodes(nodes)}" if nodes else nothing)
        return 0
    if nodes:
        console.say(f"To terminate, for {wanted}:\n{list_nodes(nodes)}")
        if not (options.yes or console.confirm(f"Terminate {count}?")):
            console.result([], "Nothing was terminated.")
            return INTERRUPTED_EXIT_CODE
    ended = teardown.carry_out(force=options.force)
    totals = teardown.totals(ended)
    done = "\n".join([f"Terminated {plural(len(ended), 'node')} {found.where}.", *totals])
    if console.as_json:
        console.say_last("\n".join(totals))
    console.result(list(map(asdict, ended)), done if ended else nothing)
    return 0
