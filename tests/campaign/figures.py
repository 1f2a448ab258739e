"""The figures of docs/reliability.md, as Markdown."""

from collections import defaultdict

from tests.campaign.scenarios import SCENARIOS

COLUMNS = ("Cases", "All faults struck", "The exit code was still the usual one", "Violations")


def figures(reports):
    """Return three tables and the totals. A case with two kinds of fault counts for both."""
    tables = [
        _table("Faults at once", reports, lambda case: [str(len(case.faults))]),
        _table("Scenario", reports, lambda case: [f"`{case.scenario}`"]),
        _table("Fault", reports, lambda case: {f"`{fault.kind}`" for fault in case.faults}),
    ]

    def total(key):
        return f"{sum(report.get(key, 0) for report in reports):,}"

    oldest = max((report.get("oldest destroyed", 0) for report in reports), default=0)
    totals = {
        "Logs compared": total("logs"),
        "Files that training jobs wrote": total("files"),
        "Of those, only on a disk when a fault took it": total("destroyed"),
        "The oldest checkpoint file among these": f"{oldest:.1f} s",
        "Retries of training jobs": total("retries"),
        "Of those, from a saved step": total("resumed"),
        "Cases in which `terminate` kept a node until `--force`": total("forced"),
    }
    return "\n\n".join([*tables, _markdown(("In all cases", ""), totals.items())])


def _table(title, reports, rows_of):
    groups = defaultdict(list)
    for report in reports:
        for row in rows_of(report["case"]):
            groups[row].append(report)
    rows = [(row, *_counts(groups[row])) for row in sorted(groups)]
    return _markdown((title, *COLUMNS), [*rows, ("all", *_counts(reports))])


def _counts(reports):
    struck = [report for report in reports if len(report["struck"]) == len(report["case"].faults)]
    usual = [report for report in struck if report.get("exit_code") == SCENARIOS[report["case"].scenario].exit_code]
    return len(reports), len(struck), len(usual), sum("violation" in report for report in reports)


def _markdown(header, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
