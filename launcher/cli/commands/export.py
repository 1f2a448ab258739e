"""`launcher export kubernetes|tekton`."""

from typing import TYPE_CHECKING

from launcher.cli.commands import launch
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Command, Parser
from launcher.settings.declaration import schema_of
from launcher.settings.groups import SweepSettings

if TYPE_CHECKING:
    from launcher.export.documents import Export


def kubernetes(arguments: Arguments, console: Console) -> None:
    from launcher.export import documents

    _print(documents.kubernetes(arguments.settings, console.progress(quiet=arguments.quiet)), console)


def add_tekton_flags(parser: Parser) -> None:
    parser.add_argument("--sweep", metavar="FILE", help="run every cell of this sweep")
    parser.add_argument(
        "--builder_image", metavar="IMAGE", help="first build and push --image, with buildah from IMAGE"
    )
    for name in ("runs", "min_gpus", "max_gpus"):
        parser.add_setting(schema_of([SweepSettings])[name])
    launch.add_flags(parser)


def tekton(arguments: Arguments, console: Console) -> None:
    from launcher.export import documents

    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    _print(documents.tekton(arguments.settings, options.sweep, options.builder_image, report), console)


def _print(export: "Export", console: Console) -> None:
    console.result({"apiVersion": "v1", "kind": "List", "items": export.objects}, export.to_yaml())


SUBCOMMANDS = [
    Command("kubernetes", launch.USAGE, "print Kubernetes manifests that run a job", launch.add_flags, kubernetes),
    Command("tekton", launch.USAGE, "print a Tekton pipeline that runs a job or a sweep", add_tekton_flags, tekton),
]
COMMAND = Command(
    "export", "kubernetes|tekton [SETTINGS]", "print Kubernetes manifests or a Tekton pipeline", subcommands=SUBCOMMANDS
)
