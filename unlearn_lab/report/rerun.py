"""The command that runs a stored job again."""

import re
import shlex
from typing import Any

from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.verdict import OF_AN_AUDIT
from unlearn_lab.results.load import StoredJob

_FILES = {"data.forget": "--forget", "data.retain": "--retain", "data.train": "--retain", "data.holdout": "--holdout"}
_NEEDLESS_QUOTES = re.compile(
    r"^([\w.]+=)'([a-zA-Z/][\w-]*[_./][\w./-]*)'$"
)  # around a name that is no number or keyword


def command_of(job: StoredJob) -> str:
    """Return the job's own command, quoted for a POSIX shell."""
    record, settings = job.record, job.record["settings"]
    if any("store/.inputs/" in override for override in record["overrides"]):
        return "# This audit was given models or rows in memory. Call unlearn_lab.audit with them again."
    typed = {*map(key_of, record["overrides"])}
    # A job that took the defaults of an earlier release names them, since today's differ.
    earlier = [f"data={record['choices']['data']}"] * ("data" not in typed)
    earlier += ["llc=quick"] * ("llc" not in typed and "paper" not in settings["llc"] and "llc" in job.metrics)
    overrides = [_NEEDLESS_QUOTES.sub(r"\1\2", override) for override in (*earlier, *record["overrides"])]
    arguments = _audit(settings, overrides) if settings.get("audit") else overrides
    own = ["-cd", record["config_dir"]] if record.get("config_dir") else []
    return shlex.join(["python", "-m", "unlearn_lab", *arguments, *own])


def _audit(settings: dict[str, Any], overrides: list[str]) -> list[str]:
    audit, data, typed = settings["audit"], settings["data"], {*map(key_of, overrides)}
    models = ["--original", settings["model"]["name"], "--unlearned", audit["unlearned"]]
    models += ["--retrained", *audit["retrained"]] if audit["retrained"] else []
    files = [part for key, flag in _FILES.items() if key in typed for part in (flag, data[key.partition(".")[2]])]
    kept = [o for o in overrides if {key := key_of(o), key.partition(".")[0]} & {*OF_AN_AUDIT} and key not in _FILES]
    return ["audit", *models, *files, "--out", settings["output_dir"], *kept]
