from pathlib import Path

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import SettingsError
from launcher.types import plural

STDOUT = "-"


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a record, log or folder, or a job's id or a sweep's or run's name")
    add("--csv", nargs="?", const=STDOUT, metavar="FILE", help="write a row for each run (default: to stdout)")
    add("--lambda_csv", metavar="DIR", help="write Lambda's wide tables of throughput and batch size")
    add("--html", metavar="FILE", help="write one page with the table, findings and charts")
    add("--png", metavar="DIR", help="write the charts")
    add("--baseline", metavar="PATH", action="append", help="exit with 1 if a result is worse or missing")
    add("--tolerance", metavar="PERCENT", type=float, help="largest drop that passes (default: by the noise)")
    add("--thermal_threshold", metavar="CELSIUS", type=float, help="temperature from which a GPU is reported as hot")
    parser.add_switch("k80", "draw TensorFlow's published K80 figures of 2017 for reference")


@command("report PATH... [FLAGS]", "compare jobs, sweeps and logs in tables, CSV and charts", add_flags)
def report(arguments: Arguments, console: Console) -> int:
    from launcher.reporting.report import report as make_report

    options = arguments.options
    for flag in ("csv", "html"):
        # In `report --csv a.log b.log`, the first log must not be taken for the output.
        if (name := getattr(options, flag)) and Path(name).exists() and Path(name).suffix != f".{flag}":
            raise SettingsError(f"--{flag} would overwrite {name}. Give it a file that ends in .{flag}")
    prints_csv = options.csv == STDOUT
    if prints_csv and console.as_json:
        raise SettingsError("--json and --csv cannot both be printed. Give --csv a file.")
    chosen = {name: getattr(options, name) for name in ("baseline", "tolerance", "thermal_threshold", "k80")}
    made = make_report(*options.paths, **chosen)

    written = []
    for name, write in [(options.csv, made.write_csv), (options.html, made.write_html)]:
        if name not in (None, STDOUT):
            write(name)
            written.append(name)
    if options.lambda_csv:
        if not (tables := made.write_lambda_csv(options.lambda_csv)):
            console.say_last("--lambda_csv wrote nothing, because no run names both its model and its devices.")
        written += tables
    if options.png:
        written += made.write_png(options.png)
    if written:
        console.say_last(f"Wrote {', '.join(map(str, written))}")

    if console.as_json:
        console.result(made.rows, None)
    else:
        console.result(None, made.to_csv().rstrip("\n") if prints_csv else str(made))
    if console.as_json or prints_csv:
        console.say_last("\n".join(made.notes))
    if not made.regressions:
        return 0
    console.say_last(
        f"{plural(len(made.regressions), 'row')} failed against the baseline: a regression, missing or inconclusive."
    )
    if console.as_json or prints_csv:  # The text has them already.
        console.say_last("\n".join(made.regressions))
    return 1
