"""The Weights & Biases (W&B) workspace. A panel has a list of metrics, or a regular expression for them."""

from typing import Any

AXIS = "timeline"  # epochs since the base, through finetune, unlearn and relearn
_GAPS = ("", "_do_nothing", "_floor")

VERDICTS = ("tables/verdict", "tables/evidence")  # the tables of the first section
PANELS: dict[str, dict[str, list[str] | str]] = {
    "Anchored LLC": {
        "Each layer, forget rows": r"^llc_anchored/forget/(layer_\d+|head)$",
        "Each layer, retain rows": r"^llc_anchored/retain/(layer_\d+|head)$",
        "Whole model": [f"llc_anchored/{split}/all" for split in ("forget", "retain")],
        "Entropy of the predictions": ["anchored_entropy/forget", "anchored_entropy/retain"],
    },
    "Unlearned against retrained": {
        "Divergence on forget rows, beside doing nothing and the floor": [f"gap{g}/vs_retrained/forget" for g in _GAPS],
        "Divergence on test rows, likewise": [f"gap{g}/vs_retrained/test" for g in _GAPS],
        "Distance between LLC profiles, likewise": [f"llc_gap{g}/vs_retrained/forget" for g in _GAPS],
        "Weight cosine with the original": r"^weight_cosine/vs_original/",
        "Membership AUC": ["mia_loss/forget"],
    },
    "Loss": {
        "Forget rows": ["loss/forget"],
        "Retain rows": ["loss/retain"],
        "Held-out forget rows": ["loss/forget_test"],
        "Test rows": ["loss/test"],
    },
    "The paper's LLC, where it was asked for": {
        "Whole model, forget rows": r"^llc(_descent)?/forget/(all|head)$",
        "Whole model, retain rows": r"^llc(_descent)?/retain/(all|head)$",
        "Each layer, forget rows": r"^llc/forget/layer_\d+$",
        "Each layer, retain rows": r"^llc/retain/layer_\d+$",
    },
}


def build_workspace(entity: str, project: str) -> Any:
    """Build the workspace, without saving it to the server."""
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as reports

    def panel(title: str, metrics: list[str] | str) -> Any:
        shown = {"metric_regex": metrics} if isinstance(metrics, str) else {"y": metrics}
        return reports.LinePlot(title=title, x=AXIS, **shown)

    sections = [
        workspaces.Section(name=name, panels=[panel(*entry) for entry in panels.items()], is_open=True)
        for name, panels in PANELS.items()
    ]
    tables = [reports.WeavePanelSummaryTable(table_name=name) for name in VERDICTS]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Did the model really forget?",
        sections=[workspaces.Section(name="Verdicts", panels=tables, is_open=True), *sections],
        runset_settings=workspaces.RunsetSettings(pinned_columns=["summary:verdict", "summary:because"]),
    )
