from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command


def add_flags(parser: Parser) -> None:
    help = 'for its start-up file: eval "$(launcher completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh"], help=help)


@command("completion bash|zsh", "print the script that turns on tab completion", add_flags)
def completion(arguments: Arguments, console: Console) -> None:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["launcher"], shell=arguments.options.shell)
    console.result(script, script)
