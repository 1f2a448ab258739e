"""The commands that print manifests."""

from launcher.cli.arguments import Arguments
from launcher.cli.commands import progress
from launcher.cli.output import Console
from launcher.exports import exporting
from launcher.sweeps.running import is_quiet


def kubernetes(arguments: Arguments, console: Console) -> None:
    _print(exporting.kubernetes(arguments.settings, progress(arguments, console)), console)


def tekton(arguments: Arguments, console: Console) -> None:
    options, report = arguments.options, console.progress(quiet=is_quiet(arguments.settings))
    _print(exporting.tekton(arguments.settings, options.sweep, options.builder_image, report), console)


def _print(export: exporting.Export, console: Console) -> None:
    console.result({"apiVersion": "v1", "kind": "List", "items": export.objects}, export.to_yaml())
