"""`launcher completion`."""

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Command, Parser


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "shell", choices=["bash", "zsh"], help='for its start-up file: eval "$(launcher completion bash)"'
    )


def completion(arguments: Arguments, console: Console) -> None:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["launcher"], shell=arguments.options.shell)
    console.result(script, script)


COMMAND = Command("completion", "bash|zsh", "print the script that turns on tab completion", add_flags, completion)
