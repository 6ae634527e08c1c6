"""The report for a terminal."""

import io

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gateway.reports import content, trials
from gateway.reports.formatting import duration, moment, printable, stage_name
from gateway.reports.schema import Report, TeamReport, TuningReport
from gateway.reports.tuning import tuning_table
from gateway.trials.summary import TrialSummary

# Each part has a mark of its own, so that the bar survives a pipe or a terminal without colour.
_MARKS_AND_COLOURS = {
    "app": ("a", "orange3"),
    "gateway": ("g", "grey62"),
    "moderation": ("m", "hot_pink"),
    "retrieval": ("s", "cyan"),
    "rerank": ("k", "yellow"),
    "queue": ("q", "red"),
    "side_calls": ("o", "grey42"),
    "load": ("l", "dark_goldenrod"),
    "server_queue": ("w", "dark_red"),
    "network": ("n", "grey74"),
    "prefill": ("▓", "dodger_blue2"),
    "reasoning": ("░", "medium_purple"),
    "decode": ("█", "green"),
    "post": ("p", "olive"),
}
_PLAIN_MARKS = {"▓": "#", "░": "~", "█": "="}
_LABEL_WIDTH = 13


def plain_console(*, stderr: bool = False, file: io.StringIO | None = None) -> Console:
    """A console that reads no markup in names, and does not squeeze tables for a pipe."""
    console = Console(highlight=False, markup=False, emoji=False, stderr=stderr, file=file)
    if not console.is_terminal:
        console.width = max(console.width, 132)
    return console


def as_text(report: Report) -> str:
    console = plain_console(file=(out := io.StringIO()))
    print_report(report, console)
    return out.getvalue()


def print_report(report: Report, console: Console) -> None:
    console.print(Text(content.period(report), style="dim"), end="\n\n")
    if not report.teams:
        console.print(content.NOTHING)
    if len(report.teams) > 1:
        print_table(content.overview(report), console)
    for team in report.teams:
        small = " (small sample)" if team.small_sample else ""
        title = f"{printable(team.team)}: {content.counts(team)}{small}"
        console.print(Text(title, style="bold"), end="\n\n")
        for concern in team.concerns:
            console.print(Text(printable(f"  {concern.title}. {concern.text}"), style="yellow"))
        if team.concerns:
            console.print()
        print_table(content.failures(team), console)
        _print_bars(team, console)
        for number, advice in enumerate(team.advice, 1):
            console.print(Text(f"  {number}. {printable(advice.title)}", style="bold"))
            console.print(Padding(Text(printable(advice.text)), (0, 0, 1, 5), expand=False))
            if advice.command:
                lines = "\n".join(map(printable, (advice.diff or "").splitlines()))
                console.print(Padding(Text(lines, style="cyan"), (0, 0, 0, 5), expand=False))
                _print_indented(advice.command, console, is_command=True)
            elif advice.can_be_applied:
                console.print("     With --policy FILE, the report gives the command for this.\n")
        for taken in team.applied:
            state = _since(taken.state, taken.state_since, report.time_zone)
            console.print(Text(f"  {printable(taken.title)}: {state}", style="bold"))
            for paragraph in filter(None, (taken.state_text, taken.text, taken.command)):
                _print_indented(paragraph, console, is_command=paragraph == taken.command)
        if team.tuning:
            print_tuning(team.tuning, console)
        print_table(content.lengths(team), console)
        if scheduling := content.scheduling(team):
            _print_facts(scheduling, console)
            console.print()
        tables = content.timings, content.groups, content.labels, content.spend, content.lever_costs
        for table_of in tables:
            print_table(table_of(team), console)
        print_table(content.policies(team, report.time_zone), console)
        _print_facts(content.facts(team), console)
        for caveat in content.caveats(team):
            console.print(Text(f"  {caveat}", style="dim"))
        console.print()
    for trial in report.trials:
        print_trial(trial, console, report.time_zone)


def _since(state: str, at: float | None, zone: str) -> str:
    return f"{state} since {moment(at, '%d %b %H:%M', zone)} {zone}" if at else state


def _print_indented(text: str, console: Console, *, is_command: bool) -> None:
    if is_command:  # in one line, so that it can be copied
        console.print(Text(f"     {printable(text)}", style="cyan"), soft_wrap=True, end="\n\n")
    else:
        console.print(Padding(Text(printable(text)), (0, 0, 1, 5), expand=False))


def print_tuning(tuning: TuningReport, console: Console) -> None:
    console.print(Padding(Text(printable(tuning.text)), (0, 0, 1, 2), expand=False))
    print_table(tuning_table(tuning), console)


def print_trial(trial: TrialSummary, console: Console, zone: str = "UTC") -> None:
    state = _since(trials.state(trial), trials.since(trial), zone)
    title = printable(f"{trial.team}: {trials.title(trial)}: {state}")
    console.print(Text(title, style="bold"), end="\n\n")
    for paragraph in (trial.reason, trials.speed(trial), trials.next_step(trial)):
        console.print(Padding(Text(printable(paragraph)), (0, 0, 1, 2), expand=False))
    if trial.command:
        _print_indented(trial.command, console, is_command=True)
    _print_facts(trials.facts(trial), console)
    console.print()
    print_table(trials.arms(trial), console)


def _print_facts(facts: list[tuple[str, str]], console: Console) -> None:
    for name, value in facts:
        console.print(Text(f"  {name + ':':<27}{printable(value)}"))


def print_table(table: content.Table, console: Console) -> None:
    if not table.rows:
        return
    # Figures are never cut short: a table too wide for the terminal goes on below itself.
    cells = [[printable(cell) for cell in row] for row in (table.head, *table.rows)]
    widths = [min(40, max(map(len, column))) + 3 for column in zip(*cells, strict=True)]
    labels = list(range(table.labels))
    pages = [labels.copy()]
    for column in range(table.labels, len(widths)):
        if pages[-1] != labels and sum(widths[c] for c in [*pages[-1], column]) >= console.width:
            pages.append(labels.copy())
        pages[-1].append(column)
    for page in pages:
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for column in page:
            justify = "left" if column < table.labels else "right"
            drawn.add_column(cells[0][column], justify=justify, overflow="fold", max_width=40)  # type: ignore[arg-type]
        for row in cells[1:]:
            drawn.add_row(*(Text(row[column]) for column in page))
        console.print(Padding(drawn, (0, 0, 1, 1), expand=False))


def figures_table(*headings: str) -> Table:
    """An empty table whose first column holds names, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, heading in enumerate(headings):
        table.add_column(heading, justify="right" if at else "left", overflow="fold")
    return table


def _print_bars(team: TeamReport, console: Console) -> None:
    longest = max((bar.total_ms for bar in team.bars.values()), default=0)
    room = max(10, min(console.width, 100) - _LABEL_WIDTH - 12)
    for name, bar in team.bars.items() if longest else ():
        line, legend = Text(f"  {content.BAR_NAMES[name]:<{_LABEL_WIDTH - 2}}"), []
        reached, drawn = 0.0, 0
        for part, ms in content.bar_parts(bar.segments_ms).items():
            mark, colour = _MARKS_AND_COLOURS.get(content.part_of(part), (".", "grey50"))
            if not console.encoding.startswith("utf"):
                mark = _PLAIN_MARKS.get(mark, mark)
            reached += ms
            cells = round(reached / longest * room) - drawn
            drawn += cells
            line.append(mark * cells, style=colour)
            said = f" {printable(stage_name(part))} {duration(ms)}"
            legend.append(Text.assemble((mark, colour), said))
        console.print(line.append(f" {duration(bar.total_ms)}"))
        console.print(Padding(Text("  ").join(legend), (0, 0, 0, _LABEL_WIDTH), expand=False))
    console.print()
