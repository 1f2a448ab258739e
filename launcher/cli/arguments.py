"""The commands and their flags. Flags for settings are generated from the declarations."""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from launcher.errors import SettingsError, command_hint
from launcher.images import BUILD_SETTINGS
from launcher.planning.load import locating_names, schema
from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import Declaration, schema_of
from launcher.settings.groups import SweepSettings, TaskSettings
from launcher.settings.sources import did_you_mean
from launcher.workloads.benchmark.settings import BenchmarkSettings
from launcher.workloads.command.settings import CommandSettings
from launcher.workloads.triton.settings import InferSettings

NOT_FOR_INFER = ("workload", "num_workers", "num_ps", "colocate_ps", "ps_type", "ps_cpu", "ps_memory", "resume")
INFERRING = (
    *(
        name
        for name, declaration in schema().items()
        if declaration.group not in (RecipeSettings, CommandSettings, BenchmarkSettings, TaskSettings)
        and name not in NOT_FOR_INFER
    ),
    *("device", "num_gpus", "num_batches", "num_warmup_batches"),
)
FIELDS = {**schema(), **schema_of([SweepSettings])}


class Command(NamedTuple):
    purpose: str
    settings: Sequence[str] = ()
    switches: Mapping[str, str] = {}
    takes_run: bool = False

    @property
    def describes_a_launch(self) -> bool:
        return "workload_args" in self.settings


COMMANDS = {
    "launch": Command("get or reuse nodes, run a job, stream its logs and print the result", tuple(schema())),
    "plan": Command("make a launch's checks and show its price and requests, changing nothing", tuple(schema())),
    "status": Command(
        "list runs, their nodes and their latest job",
        locating_names(),
        {"all_regions": "look in every region of the account"},
        takes_run=True,
    ),
    "attach": Command(
        "follow a run's job to its result, taking over if its launcher has gone", locating_names(), takes_run=True
    ),
    "logs": Command(
        "print a log of a run's latest job", locating_names(), {"follow": "go on until the job ends"}, takes_run=True
    ),
    "cancel": Command("end a run's job and keep its nodes", locating_names(), takes_run=True),
    "ssh": Command("open a shell on a node, or run a command on one or all", locating_names(), takes_run=True),
    "terminate": Command(
        "end the nodes of a run, of a key pair, or of both at once",
        (*locating_names(), "key_name"),
        {
            "dry_run": "only list them",
            "force": "end nodes even if they hold output that was not downloaded",
            "all_owners": "other owners' nodes too",
            "include_untagged": "also instances with that key which the launcher did not start",
        },
        takes_run=True,
    ),
    "sweep": Command("run a matrix of jobs on reused nodes, or what is missing of it", tuple(schema())),
    "infer": Command("measure the throughput and latency of models on Triton", INFERRING),
    "report": Command(
        "compare jobs, sweeps and logs in tables, CSV and charts",
        switches={"k80": "draw TensorFlow's published K80 figures of 2017 for reference"},
    ),
    "ami build": Command(
        "build an image with TensorFlow and the benchmark, for nodes like --worker_type or for pods",
        BUILD_SETTINGS,
        {"container": "build a container image here, and push it to --image or else to ECR"},
    ),
    "ami list": Command("list the images that were built", ("region", "profile")),
    "ami delete": Command("delete built images, and their snapshots", ("region", "profile")),
    "export kubernetes": Command("print manifests that run a job without the launcher", tuple(schema())),
    "export tekton": Command("print a Tekton pipeline that runs a job or a sweep", tuple(schema())),
    "patch": Command("mend a tensorflow/benchmarks checkout in place"),
}
USAGES = {
    "launch": "launcher [COMMAND] [SETTINGS] [-- BENCHMARK FLAGS]",
    "sweep": "launcher sweep FILE [SETTINGS] [-- BENCHMARK FLAGS]",
    "infer": "launcher infer --model_repository=REPOSITORY [SETTINGS] [IMAGES]",
    "ssh": "launcher ssh RUN [NODE] [SETTINGS] [-- COMMAND]",
}
BOOLEANS = [name for name, declared in FIELDS.items() if declared.type is bool]
SWITCHES = {
    "json": "print one JSON document, also on failure",
    "yes": "do not ask before terminating or deleting",
    "debug": "show tracebacks",
}
SWEEPING = {"sweep": [each.name for each in fields(SweepSettings)], "export tekton": ["runs", "min_gpus", "max_gpus"]}
REPORTING: dict[str, dict[str, Any]] = {
    "csv": {"nargs": "?", "const": "-", "metavar": "FILE", "help": "write a row for each run; alone, print that"},
    "lambda_csv": {"metavar": "DIR", "help": "write Lambda's wide tables of throughput and batch size"},
    "html": {"metavar": "FILE", "help": "write one page with the table, findings and charts"},
    "png": {"metavar": "DIR", "help": "write the charts"},
    "baseline": {"metavar": "PATH", "action": "append", "help": "exit with 1 if a result is worse than it is there"},
    "tolerance": {"metavar": "PERCENT", "type": float, "help": "the least drop that counts; 2 with repeats, else 5"},
    "thermal_threshold": {"metavar": "CELSIUS", "type": float, "help": "from which a GPU is reported as hot"},
}
OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "report": REPORTING,
    "logs": {"task": {"help": "such as ps/0; the task with the result unless given"}},
    "ami build": {"engine": {"choices": ["docker", "podman"], "help": "for --container; the first found unless given"}},
    "export tekton": {
        "sweep": {"metavar": "FILE", "help": "a cell for each of this sweep's"},
        "builder_image": {"metavar": "IMAGE", "help": "first build and push --image, with the buildah in this one"},
    },
}
"""By command, its flags that are no settings."""
SHORT_FLAGS = {
    "models": ("-m", "--model"),
    "batch_sizes": ("-b", "--batch_size"),
    "classes": ("-c",),
    "scaling": ("-s",),
    "protocol": ("-i",),
    "url": ("-u",),
}
"""For `infer`, as Triton's own clients have them."""
OTHER_HELP = {
    "run": "name of the run",
    "provider": "look only there; wherever the run was launched unless given",
    "key_name": "EC2 key pair; without a run, $LIMIT_TO_KEY or else $KEY_NAME",
}
"""For the commands that act on existing runs, where these have no default."""


class Arguments(NamedTuple):
    command: str
    settings: dict[str, Any]
    """Keywords for the library."""
    options: argparse.Namespace


class HelpWanted(Exception):
    """Carries the help text to the console. argparse would ignore that it cannot be written."""


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: object = None) -> NoReturn:
        raise HelpWanted(self.format_help())

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}\nFor help: {self.get_default('help_hint')}")


def parse(argv: Sequence[str]) -> Arguments:
    words = list(argv)
    workload_args = None
    if "--" in words:
        split = words.index("--")
        words, workload_args = words[:split], words[split + 1 :]
    name = _take_command(words) or "launch"
    if name in ("ami", "export"):
        name = _take_verb(name, words)
    if name not in COMMANDS:
        raise SettingsError(
            f"There is no command {name}.{did_you_mean(name, COMMANDS)} Commands: {', '.join(COMMANDS)}."
        )
    parser = _build_parser(name)
    booleans = [each for each in BOOLEANS if each not in COMMANDS[name].switches]
    options, unknown = parser.parse_known_intermixed_args(list(_normalised(words, booleans)))
    if unknown:
        parser.error(_explain_unknown(unknown, name))
    if name == "ssh":
        options.words, workload_args = workload_args, None
        if options.node is None and "/" in (options.named_run or ""):  # The run is named by a setting.
            options.named_run, options.node = None, options.named_run
    if workload_args is not None and not COMMANDS[name].describes_a_launch:
        parser.error(f"{name} takes nothing after --")
    names = (*COMMANDS[name].settings, *SWEEPING.get(name, []), "config")
    settings = {key: value for key, value in vars(options).items() if key in names}
    if (named := getattr(options, "named_run", None)) is not None:
        if settings["run"] not in (None, named):
            parser.error(f"two runs are named: {named} and {settings['run']}")
        settings["run"] = named
    if name == "infer" and options.named_images is not None:
        if options.images is not None:
            parser.error("IMAGES is given twice")
        settings["images"] = options.named_images
    if workload_args:
        settings["workload_args"] = workload_args
    return Arguments(name, settings, options)


def _take_command(words: list[str]) -> str | None:
    """Switches such as --debug may stand before it."""
    first = next((word for word in words if word.removeprefix("--") not in (*SWITCHES, "quiet")), "-")
    return None if first.startswith("-") else words.pop(words.index(first))


def _take_verb(name: str, words: list[str]) -> str:
    if verb := _take_command(words):
        return f"{name} {verb}"
    verbs = [each.removeprefix(f"{name} ") for each in COMMANDS if each.startswith(f"{name} ")]
    parser = _Parser(
        prog=f"launcher {name}",
        usage=f"launcher {name} {'|'.join(verbs)} [SETTINGS]",
        description=_list_commands(f"{name} "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.parse_known_args(words)
    choices = f"{', '.join(verbs[:-1])} or {verbs[-1]}"
    raise SettingsError(f"{name} must be followed by {choices}.\nFor help: {command_hint(name, '--help')}")


def _list_commands(prefix: str = "") -> str:
    return "\n".join(f"  {name:<19}{each.purpose}" for name, each in COMMANDS.items() if name.startswith(prefix))


def _normalised(words: list[str], booleans: Sequence[str]) -> Iterator[str]:
    """Underscores for dashes, and a value for each bare switch so that it cannot swallow a run's name."""
    for word, following in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not word.startswith("--"):
            yield word
        elif name in booleans and not equals and following.lower() not in ("true", "false", "yes", "no", "1", "0"):
            yield f"--{name}=true"
        else:
            yield f"--{name}{equals}{value}"


def _explain_unknown(words: list[str], name: str) -> str:
    flag = next((word.partition("=")[0] for word in words if word.startswith("-")), None)
    if flag is None or (name == "ssh" and not flag.startswith("--")):
        return f"unexpected argument {words[0]}{'. A command goes after --' * (name == 'ssh')}"
    command = COMMANDS[name]
    known = [*_with_flags(command.settings), *command.switches, *SWITCHES, "config"]
    known += [*SWEEPING.get(name, []), *OPTIONS.get(name, {})]
    hint = did_you_mean(flag.lstrip("-"), known, "--")
    if command.describes_a_launch and not hint:
        hint = " Flags for the benchmark go after --"
    return f"{name} has no flag {flag}.{hint}"


def _with_flags(names: Iterable[str]) -> list[str]:
    return [name for name in names if schema()[name].flag]


def _build_parser(name: str) -> _Parser:
    command = COMMANDS[name]
    launching = name == "launch"
    parser = _Parser(
        prog=f"launcher {name}",
        usage=USAGES.get(name),
        description=f"Commands (launch unless given):\n{_list_commands()}" if launching else command.purpose,
        epilog="A setting is also the variable LAUNCHER_<NAME> and a key of the --config file." if launching else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.set_defaults(help_hint=command_hint(*name.split() * (not launching), "--help"))
    if command.takes_run:
        parser.add_argument("named_run", nargs="?", metavar="RUN", help="the same as --run")
    if name == "ssh":
        purpose = "such as ps/0; unless given, worker/0 for a shell and all for a command"
        parser.add_argument("node", nargs="?", metavar="NODE", help=purpose)
    if name == "infer":
        parser.add_argument("named_images", nargs="?", metavar="IMAGES", help="the same as --images")
    if name == "ami delete":
        parser.add_argument("images", nargs="+", metavar="AMI", help="an id from `ami list`")
    if name == "patch":
        parser.add_argument("folder", metavar="DIR", help="the checkout, or its scripts/tf_cnn_benchmarks")
    if name == "sweep":
        parser.add_argument("file", metavar="FILE", help="a YAML matrix, or a config_*.sh of Lambda's scripts")
    if name in SWEEPING:
        section = parser.add_argument_group(SweepSettings.__doc__)
        for each in SWEEPING[name]:
            _add_setting(section, FIELDS[each], FIELDS[each].purpose)
    if name == "report":
        purpose = "a job, sweep, log or folder of them, or the name of a sweep or run"
        parser.add_argument("paths", nargs="+", metavar="PATH", help=purpose)
    for flag, details in OPTIONS.get(name, {}).items():
        parser.add_argument(f"--{flag}", **details)
    sections: dict[str, Any] = {}
    for setting in sorted(_with_flags(command.settings), key=lambda each: not _leads(each, name)):
        declaration = schema()[setting]
        title = "Most used" if _leads(setting, name) else str(declaration.group.__doc__)
        title = title if command.describes_a_launch or name == "infer" else "Settings"
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        aliases = SHORT_FLAGS.get(setting, ()) if name == "infer" else ()
        other_help = OTHER_HELP.get(setting) if command.takes_run else None
        _add_setting(sections[title], declaration, other_help or declaration.help, *aliases)
    general = parser.add_argument_group("General")
    if command.settings:
        general.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    for switch, purpose in {**command.switches, **SWITCHES}.items():
        general.add_argument(f"--{switch}", action="store_true", help=purpose)
    general.add_argument("-h", "--help", action="help", help="show this help")
    return parser


def _leads(setting: str, command: str) -> bool:
    return schema()[setting].group is InferSettings if command == "infer" else schema()[setting].common


def _add_setting(section: Any, declared: Declaration, help: str, *aliases: str) -> None:
    details: dict[str, Any] = {"metavar": declared.name.rpartition("_")[2].upper()}
    if declared.name in BOOLEANS:
        details = {"nargs": "?", "metavar": "BOOL"}
    elif declared.default is False:
        details = {"nargs": "?", "const": "true", "metavar": "NAME"}
    elif isinstance(declared.default, tuple):
        details["action"] = "append"
    section.add_argument(f"--{declared.name}", *aliases, help=help, **details)
