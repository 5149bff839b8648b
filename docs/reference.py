"""A hook for MkDocs, which writes the reference pages from the code and from conf/."""

import ast
import inspect
import itertools
import json
import re
import typing

from glossary import METRICS
from mkdocs.structure.files import File

import unlearn_lab
from unlearn_lab.config import Job
from unlearn_lab.config.base import Settings
from unlearn_lab.sweep.arguments import CONF, parse
from unlearn_lab.sweep.compose import jobs_of

NOT_TYPED = ("choices", "overrides", "config_dir", "launcher", "search", "added", "audit")  # a job derives these
FOR_PLUG_INS = ("methods.method.Method", "evaluation.metric.Score", "evaluation.metric.Evidence")
FOR_PLUG_INS += ("evaluation.metric.Benchmark", "attacks.attack.Attack", "errors.UserError")


def on_files(files, config):
    for name, page in {"settings": settings, "metrics": metrics, "python": python}.items():
        files.append(File.generated(config, f"reference/{name}.md", content=page()))
    return files


def settings():
    (job,) = jobs_of(parse([]))
    page = "# Settings\n\nChange a setting with `key=value`. The values here are those of a command with no "
    page += "overrides. A model, a data set or a method may bring its own, which `--cfg job` prints.\n"
    rows = [row for row in _fields(Job, job) if not row[0].startswith(NOT_TYPED)]
    groups = {key.partition(".")[0] for key, *_ in rows if "." in key}
    page += _section("The job", [row for row in rows if row[0].partition(".")[0] not in groups])
    for group in (key for key, *_ in rows if key in groups):
        about = next(sentence for key, _, sentence in rows if key == group)
        page += _section(group, [row for row in rows if row[0].startswith(f"{group}.")], about)
    for file in sorted(CONF.glob("method/*.yaml")):
        own = re.findall(r"(?m)^ *(?!unlearn|defaults)([a-z]\w*): (.+?)  # (.+)$", file.read_text())
        page += _section(f"method={file.stem}", [(f"method.{key}", *rest) for key, *rest in own]) if own else ""
    return page


def metrics():
    page = "# Metrics\n\nThese are the names in the `metric` column of [a job's results](../results.md). A loss is a "
    page += "mean negative log-likelihood in nats. An AUC is the area under the curve: 0.5 is chance, and 1 is sure.\n"
    for group, sentences in METRICS.items():
        rows = "".join(f"| `{name}` | {sentence} |\n" for name, sentence in sentences.items())
        page += f"\n## {group}\n\n| Metric | Meaning |\n| --- | --- |\n{rows}"
    return page


def python():
    homes = (f"{home}.{name}" for name, home in unlearn_lab._HOMES.items())
    parts = {
        "Import these from `unlearn_lab`": [*homes, "geometry.signatures"],
        "For your own methods and metrics": FOR_PLUG_INS,
    }
    return "# Python\n" + "".join(
        f"\n## {title}\n" + "".join(f"\n::: unlearn_lab.{path}\n" for path in paths) for title, paths in parts.items()
    )


def _fields(group, values, prefix=""):
    """Each setting's key, its value and its sentence, with those of the groups inside it."""
    sentences = {}
    for kind in (kind for kind in group.__mro__ if issubclass(kind, Settings)):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                sentences[field.target.id] = " ".join(after.value.value.split())
    for name, field in group.model_fields.items():
        value = getattr(values, name, None if field.is_required() else field.default)
        inner, named = next(_groups_in(field.annotation), None), "dict[" in str(field.annotation)
        shown = "" if isinstance(value, Settings | dict) else json.dumps(value, default=str).strip('"')
        yield prefix + name, shown, sentences[name]
        if inner:
            yield from _fields(inner, value, f"{prefix}{name}." + "NAME." * named)


def _groups_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for part in typing.get_args(annotation):
        yield from _groups_in(part)


def _section(title, rows, about=""):
    lines = "".join(f"| `{key}` | {f'`{value}`' if value else ''} | {sentence} |\n" for key, value, sentence in rows)
    return f"\n## {title}\n\n{about}\n\n| Key | Value | Meaning |\n| --- | --- | --- |\n{lines}"
