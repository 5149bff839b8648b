"""The `report` command."""

from argparse import Namespace

from unlearn_lab import terminal
from unlearn_lab.commands.arguments import SHOW_TEXT
from unlearn_lab.errors import notify
from unlearn_lab.report.log_folders import comparisons_in, logs_in
from unlearn_lab.report.page import write_report
from unlearn_lab.report.published import write_log_report
from unlearn_lab.results.load import walk
from unlearn_lab.results.record import RECORD


def main(options: Namespace) -> int:
    folder, logs = options.folder, logs_in(options.folder)
    has_jobs = any(RECORD in files for _, files in walk(folder))
    if options.original or options.retrained or (logs and not has_jobs):
        page, answers = write_log_report(
            folder, options.out, comparisons_in(folder, options.original, options.retrained)
        )
        for answer in answers:
            terminal.say(f"{answer.label}: {answer.words}\n  {answer.worst.because}")
    else:
        if logs:
            notify(f"This report is on the folder's jobs. For one on logs such as {logs[0]}, give the folder of those.")
        page = write_report(folder, options.out, SHOW_TEXT.get(options.show_text))
    terminal.say(f"Report: {page}")
    return 0
