from dataclasses import asdict
from pathlib import Path

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.display.text import printable
from launcher.errors import JobFailed, SettingsError
from launcher.types import Failure


def add_flags(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the checkout, or its scripts/tf_cnn_benchmarks")


@command("patch DIR", "patch a tensorflow/benchmarks checkout in place", add_flags)
def patch(arguments: Arguments, console: Console) -> None:
    from tempfile import TemporaryDirectory

    from launcher.jobs.prepare.patching import patch_sources
    from launcher.providers.local.provider import this_computer
    from launcher.workloads.tf_cnn_benchmarks.workload import ENTRY_POINT, SUBFOLDER, source_patch

    given = Path(arguments.options.folder).expanduser()
    folder = given / SUBFOLDER if (given / SUBFOLDER / ENTRY_POINT).is_file() else given
    if not (folder / ENTRY_POINT).is_file():
        raise SettingsError(f"{given} is no checkout of tensorflow/benchmarks: it has no {SUBFOLDER}/{ENTRY_POINT}.")
    with TemporaryDirectory() as node_home:  # For the patch's notes to later uploads, which only a real node needs.
        outcome = patch_sources(this_computer(Path(node_home)), source_patch(str(folder.resolve()), "Check DIR."))
    console.result(asdict(outcome), printable(f"{folder}: {outcome}"))
    if outcome.skipped:
        raise JobFailed(Failure("py3_error", None, "Some files were left as they are. Fix their syntax by hand."))
