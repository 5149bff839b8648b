"""The `workspace` command."""

from argparse import Namespace

from unlearn_lab import terminal
from unlearn_lab.errors import UserError, cause_of
from unlearn_lab.tracking.run import logged_in
from unlearn_lab.tracking.workspace import PANELS, VERDICTS, build_workspace


def main(options: Namespace) -> int:
    workspace = build_workspace(options.entity, options.project)
    if options.dry_run:
        terminal.say("Verdicts", "bold")
        terminal.say(f"  {', '.join(VERDICTS)}")
        for section, panels in PANELS.items():
            terminal.say(section, "bold")
            for title, metrics in panels.items():
                terminal.say(f"  {title}: {metrics if isinstance(metrics, str) else ', '.join(metrics)}")
        return 0
    if not logged_in():
        raise UserError("A workspace is saved on the W&B server. Run `wandb login` first, or add --dry-run.")
    try:
        workspace.save()
    except Exception as error:  # the client has no common class for its errors
        raise UserError(f"W&B did not save the workspace: {cause_of(error)}. Check --entity and --project.") from None
    terminal.say(f"Workspace: {workspace.url}")
    return 0
