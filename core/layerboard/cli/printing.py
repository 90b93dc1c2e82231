"""What `layerboard check` prints for a person. Names go through `Text`, so none is markup."""

import sys
from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from layerboard.cli.verdict import Verdict
from layerboard.diagnosis.finding import Finding
from layerboard.diagnosis.text import consequences_of
from layerboard.reading.hparams import as_text
from layerboard.reading.status import CLEAN, NO_STATISTICS, SICK, UNREADABLE

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}
_SUMMARIES = {
    SICK: "sick",
    CLEAN: "clean",
    NO_STATISTICS: "with no layer statistics",
    UNREADABLE: "unreadable",
}
_MOST_REMARKS, _MOST_HPARAMS = 3, 12


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    console = Console(highlight=False)
    # Printed apart, as rich answers a broken pipe by exiting with status 1.
    with console.capture() as captured:
        _describe(verdicts, console)
    print(captured.get(), end="")


def _describe(verdicts: Sequence[Verdict], console: Console) -> None:
    for verdict in verdicts:
        console.print(_headline(verdict), soft_wrap=True)
        if verdict.hparams:
            console.print(_text(f"  {_hparams(verdict)}", "cyan"), soft_wrap=True)
        remarks = verdict.skipped + verdict.notes
        for note in remarks[:_MOST_REMARKS]:
            console.print(_text(f"  {note}", "dim"), soft_wrap=True)
        if (more := len(remarks) - _MOST_REMARKS) > 0:
            console.print(f"  and {more:,} more: see --json", style="dim")
        if verdict.findings:
            console.print(_table(verdict.findings))
    if len(verdicts) > 1:
        counts = Counter(each.status for each in verdicts)
        parts = (f"{counts[each]} {words}" for each, words in _SUMMARIES.items() if counts[each])
        console.print(f"\n{len(verdicts)} runs: {', '.join(parts)}")


def _headline(verdict: Verdict) -> Text:
    line = _text(verdict.path, "bold").append(": ", "not bold")
    if verdict.status == UNREADABLE:
        return line.append("could not be read", _STYLES["error"])
    if verdict.status == NO_STATISTICS:
        why = "no layer statistics, so nothing was checked. Train with an adapter to log them."
        return line.append(why, "not bold yellow")
    counts = Counter(each.severity for each in verdict.findings)
    if verdict.status == CLEAN:
        line.append("no warnings", "green")
    else:
        grave = [each for each in ("error", "warning") if counts[each]]
        line.append(", ".join(_counted(counts[each], each) for each in grave), _STYLES[grave[0]])
    seen = f"{_counted(verdict.layers, 'layer')}, {_counted(verdict.samples, 'sample')}"
    reach = "" if verdict.last_step is None else f" up to step {verdict.last_step:,}"
    return line.append(f" ({seen}{reach})", "not bold dim")


def _hparams(verdict: Verdict) -> str:
    shown = [f"{name}={as_text(value)}" for name, value in verdict.hparams.items()]
    more = len(shown) - _MOST_HPARAMS
    return ", ".join(shown[:_MOST_HPARAMS]) + f" and {more:,} more: see --json" * (more > 0)


def _table(findings: Sequence[Finding]) -> Table:
    table = Table(box=box.ROUNDED, show_lines=True, border_style="dim")
    table.add_column("Finding", no_wrap=True)
    table.add_column("Layer", overflow="fold", max_width=40)
    table.add_column("What is wrong, and what to try", overflow="fold", max_width=90)
    for each in findings:
        head = Text.assemble((each.rule, _STYLES[each.severity]), f"\n{each.severity}")
        head.append(f"\nat step {each.step:,}", "dim")
        if each.since_step != each.step:
            head.append(f"\nfirst seen at {each.since_step:,}", "dim")
        if each.cleared_step is not None:
            head.append(f"\ncleared at {each.cleared_step:,}", "dim")
        body = _text(each.message)
        if consequences := consequences_of(each):
            body.append(f"\n{consequences}", "dim")
        body.append("\n").append_text(_text(each.advice, "green"))
        layer = _text(each.layer, "bold")
        if described := each.label.removeprefix(each.layer).strip():
            layer.append("\n").append_text(_text(described, "not bold dim"))
        table.add_row(head, layer, body)
    return table


def _text(words: str, style: str = "") -> Text:
    """Text that cannot drive the terminal, and that its encoding can show."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)
    return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
