"""The `report` command."""

from argparse import Namespace

from unlearn_lab import terminal
from unlearn_lab.commands.arguments import SHOW_TEXT
from unlearn_lab.report.page import write_report


def main(options: Namespace) -> int:
    terminal.say(f"Report: {write_report(options.folder, options.out, SHOW_TEXT.get(options.show_text))}")
    return 0
