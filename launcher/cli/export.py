"""The commands that print manifests."""

from launcher.cli.arguments import Arguments
from launcher.cli.commands import progress
from launcher.cli.output import Console
from launcher.export import documents
from launcher.sweeps.runner import is_quiet


def kubernetes(arguments: Arguments, console: Console) -> None:
    _print(documents.kubernetes(arguments.settings, progress(arguments, console)), console)


def tekton(arguments: Arguments, console: Console) -> None:
    options, report = arguments.options, console.progress(quiet=is_quiet(arguments.settings))
    _print(documents.tekton(arguments.settings, options.sweep, options.builder_image, report), console)


def _print(export: documents.Export, console: Console) -> None:
    console.result({"apiVersion": "v1", "kind": "List", "items": export.objects}, export.to_yaml())
