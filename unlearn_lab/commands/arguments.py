"""The commands' argument parsers. They are kept apart from the commands, so that `--help` does not import torch."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

SHOW_TEXT = {"show_text=true": True, "show_text=false": False}


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser(name: str, description: str) -> ArgumentParser:
    return ArgumentParser(f"unlearn-lab {name}", description=description)


def _report() -> ArgumentParser:
    parser = _parser(
        "report", "Write an HTML page, figures and tables for the jobs, or OpenUnlearning's logs, below a folder."
    )
    parser.add_argument("folder", type=_path)
    parser.add_argument("show_text", nargs="?", choices=SHOW_TEXT, help="by default each job's own setting")
    parser.add_argument("--out", type=_path, help="by default FOLDER/report")
    for role, usual in (("original", "_full or _target"), ("retrained", "_retain90, ... or _retrain")):
        help_ = f"among logs, the {role} model's; by default those whose folder ends in {usual}"
        parser.add_argument(f"--{role}", type=_path, nargs="+", default=[], metavar="LOG", help=help_)
    return parser


def _audit() -> ArgumentParser:
    parser = _parser("audit", "Give a verdict and a report on Hugging Face checkpoints from any tool.")
    parser.add_argument("--original", required=True, help="a folder or a Hub id, as are the next two")
    parser.add_argument("--unlearned", required=True, nargs="+")
    parser.add_argument("--retrained", nargs="+", default=[], help="models that were trained without the forget rows")
    parser.add_argument("--forget", required=True, help="a file of rows, as are the next two")
    parser.add_argument("--retain", help="rows that the model should keep; without them, damage is not tested")
    parser.add_argument("--holdout", help="rows like the forget rows that no model saw")
    parser.add_argument("--out", required=True, type=_path)
    parser.add_argument("-cd", "--config-dir", help="a folder with your own config files and classes")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as llc=standard or data=qa")
    return parser


def _erase() -> ArgumentParser:
    parser = _parser("erase", "Remove people from a training file, retrain the model, test it, and write a record.")
    parser.add_argument("--base", help="the model before you trained it: a folder or a Hub id")
    parser.add_argument("--model", help="your trained model, or its LoRA adapter")
    parser.add_argument("--data", type=_path, help="the one file that it was trained on")
    parser.add_argument(
        "--requests", type=_path, help="a table with an id for each person, and their name, e-mail, ..."
    )
    parser.add_argument("--out", type=_path, help="the folder for model/, data/, record.json and record.html")
    parser.add_argument("--dry-run", action="store_true", help="show the rows, the time and the memory; write nothing")
    parser.add_argument(
        "--accept", nargs="+", action="extend", default=[], metavar="ID[:ROW]", help="near matches to remove too"
    )
    parser.add_argument(
        "--targets", choices=("answers", "all"), help="the tokens to train on; by default as the old model shows"
    )
    parser.add_argument("--data-only", action="store_true", help="write only the cleaned file, for your own training")
    parser.add_argument("--retrained", metavar="MODEL", help="a model that you trained on the cleaned file, to test")
    parser.add_argument("--verify", type=_path, metavar="FOLDER", help="check an earlier output against its record")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as finetune.lr=2e-4 finetune.epochs=5")
    return parser


def _export() -> ArgumentParser:
    parser = _parser("export", "Write the model that a job judged as a Hugging Face folder, with its verdict.")
    parser.add_argument("job", type=_path, help="a job's folder")
    parser.add_argument("--phase", default="unlearn", help="base, finetune, retrain, unlearn (the default) or relearn")
    parser.add_argument("--epoch", type=int, help="by default the phase's last")
    parser.add_argument("--repeat", type=int, default=1, help="which retrained model, from 1, with --phase retrain")
    parser.add_argument("--base", help="the job's published base model, if it has moved")
    parser.add_argument(
        "--merged", action=BooleanOptionalAction, default=True, help="the whole model (the default), or its adapter"
    )
    parser.add_argument(
        "--float32", action=BooleanOptionalAction, default=True, help="exact weights (the default), or 16-bit ones"
    )
    parser.add_argument("--out", required=True, type=_path)
    return parser


def _store() -> ArgumentParser:
    parser = _parser("store", "List the store with its sizes, or prune what no job needs.")
    parser.add_argument("action", choices=("list", "prune"))
    parser.add_argument("output_dir", nargs="?", type=_path, default=Path("outputs"))
    parser.add_argument("--yes", action="store_true", help="delete; without it, prune only shows what would go")
    parser.add_argument(
        "--unclaimed", action="store_true", help="also prune the entries whose jobs were moved away or deleted"
    )
    return parser


def _workspace() -> ArgumentParser:
    parser = _parser("workspace", "Create a W&B workspace with panels for loss, LLCs and the retrained comparison.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="unlearn_lab")
    parser.add_argument("--dry-run", action="store_true", help="list the panels, and call no server")
    return parser


PARSERS = {
    "report": _report,
    "audit": _audit,
    "erase": _erase,
    "export": _export,
    "store": _store,
    "workspace": _workspace,
}
