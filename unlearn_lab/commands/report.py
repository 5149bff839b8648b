"""The `report` command."""

from argparse import Namespace

from unlearn_lab import terminal
from unlearn_lab.commands.arguments import SHOW_TEXT
from unlearn_lab.errors import UserError, notify
from unlearn_lab.report.log_folders import comparisons_in, logs_in, lookalikes_in
from unlearn_lab.report.page import write_report
from unlearn_lab.report.published import write_log_report
from unlearn_lab.results.load import walk
from unlearn_lab.results.record import RECORD


def main(options: Namespace) -> int:
    if (folder := options.folder).is_file():
        raise UserError(f"{folder} is a file. Give the folder that holds all of the jobs or logs.")
    logs, has_jobs = logs_in(folder), any(RECORD in files for _, files in walk(folder))
    for path in () if has_jobs else lookalikes_in(folder):
        notify(f"{path} is left out. Only a file named TOFU_EVAL.json or MUSE_EVAL.json has the per-row values.")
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
