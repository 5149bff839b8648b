"""The `erase` command: removes people from a training file, retrains the model, tests it, and writes a record."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.config.unused import note_unused
from unlearn_lab.data.documents import source_of
from unlearn_lab.data.read import records_of
from unlearn_lab.erasure.cells import spaced
from unlearn_lab.erasure.checks import FOUND
from unlearn_lab.erasure.files import PAGE, RECORD, Folder, outputs_in
from unlearn_lab.erasure.history import History
from unlearn_lab.erasure.near import accept, add_near_matches
from unlearn_lab.erasure.recipe import job_for, old_model, other_settings
from unlearn_lab.erasure.record import UNMATCHED, Record, faults_in, read_record, runs_of, state_of
from unlearn_lab.erasure.requests import read_requests
from unlearn_lab.erasure.run import Erasure
from unlearn_lab.erasure.search import Corpus, search
from unlearn_lab.errors import UserError, notify
from unlearn_lab.store.files import file_digest
from unlearn_lab.store.written import publish, written_in

_LISTED = 10  # near matches of each request, except in a dry run


def main(options: Namespace) -> int:
    if options.verify:
        return _verify(options.verify.parent if options.verify.is_file() else options.verify)
    erasure = _searched(options)
    found, history, folder = erasure.found, erasure.history, erasure.folder
    terminal.say("\n".join(_findings(erasure)))
    status = int(any(not own.rows and own.request.id not in history.requests for own in found))
    if erasure.matched and not options.data_only:
        terminal.say(_plan(erasure))
    if options.dry_run:
        terminal.say(erasure.estimate() if erasure.matched and not options.data_only else "No model would be trained.")
        return status
    with folder.opened():
        record = _replaceable(erasure, cleaned := erasure.write_data())
        if options.data_only:
            publish(options.out, {erasure.cleaned.as_posix(): cleaned.read_bytes()})
            terminal.say(
                f"The cleaned file is {options.out / 'data' / cleaned.name}. Train on it, then add --retrained."
            )
            return status
        if record and _is_the_same(record, erasure):
            terminal.say(f"{options.out} already holds this erasure.")
        else:
            record = erasure.run(record)
            folder.publish()
    terminal.say("\n".join(_outcome(record, options.out)))
    return int(any(own["verdict"] in (*FOUND, UNMATCHED) for own in record["requests"]))


def _searched(options: Namespace) -> Erasure:
    """Check the arguments, read the two files, and find each request's rows."""
    needed = ["base", "model"] * (not options.data_only) + ["data", "requests"] + ["out"] * (not options.dry_run)
    if lacking := [f"--{flag}" for flag in needed if not getattr(options, flag)]:
        raise UserError(f"erase needs {', '.join(lacking)}. `erase --help` explains them.")
    for flag in ("data", "requests"):
        if not (path := getattr(options, flag)).is_file():
            raise UserError(
                f"--{flag} {path}: {'that is a folder. Give one' if path.is_dir() else 'there is no such'} file."
            )
    options.overrides += [own for own in options.accept if re.match(r"[a-z_.]+=", own)]  # typed after --accept
    options.accept = [own for own in options.accept if own not in options.overrides]
    folder = Folder(options.out or Path("clean"))
    if not options.dry_run:
        folder.refuse_to_hold(
            {flag: vars(options)[flag] for flag in ("base", "model", "retrained", "data", "requests")}
        )
    requests, history = read_requests(options.requests), History(options.model)
    job = job_for(options, folder.training, history.settings)
    note_unused(job, options.overrides)
    source = source_of(job.data, "train" if job.data.labelled else "retain", "train", key="--data")
    if not (rows := records_of(source)):
        raise UserError(f"{source} has no rows.")
    found = search(corpus := Corpus(rows), requests)
    add_near_matches(corpus, found)
    for own in found:
        if {word for word in spaced(" ".join(own.names)).split() if len(word) > 2} & {*spaced(own.request.id).split()}:
            raise UserError(
                f"The id in row {found.index(own)} of the requests is a name in its rows. Use a ticket's number."
            )
    history.require_searched(found, data_hash := file_digest(options.data))
    accept(found, options.accept + history.choices(found, data_hash, options.accept))
    if len({number for own in found for number in own.rows}) == len(rows):
        most = max(found, key=lambda own: len(own.rows))
        raise UserError(
            f"The requests match every row of {options.data}. {most.request.id} alone has {len(most.rows):,}."
        )
    return Erasure(options, job, source, corpus, found, history, folder)


def _findings(erasure: Erasure) -> Iterator[str]:
    found, listed = erasure.found, None if erasure.options.dry_run else _LISTED
    removed = len({number for own in found for number in own.rows})
    columns = dict.fromkeys(one.column for own in found for one in own.request.identifiers if one.sure)
    yield f"The people are looked for by the requests' columns: {', '.join(columns)}."
    yield f"{removed:,} of the {len(erasure.corpus.rows):,} rows of {erasure.options.data} match, counted from 0."
    for own in found:
        none = "no rows, and erased before" if own.request.id in erasure.history.requests else "NO ROW MATCHES"
        yield f"  {own.request.id}: " + (f"row{'s' * (len(own.rows) > 1)} {runs_of(own.rows)}" if own.rows else none)
        for row, near in [*own.near.items()][:listed]:
            words = f": {near.words!r}" * erasure.job.show_text
            yield f"    near match in row {row}{f', column {near.column}' * bool(near.column)} ({near.reason}){words}"
        if listed and len(own.near) > listed:
            yield f"    and {len(own.near) - listed:,} more near matches, which --dry-run lists"
    if first := next((own for own in found if own.near), None):
        yield (
            f"Near matches are kept. To remove one, add --accept {first.request.id}:{next(iter(first.near))}, or "
            f"--accept {first.request.id} for all of that request's."
            + " show_text=true shows their words."
            * (not erasure.job.show_text)
        )


def _plan(erasure: Erasure) -> str:
    job, old = erasure.job, old_model(erasure.options)
    kind = (
        "questions or conversations" if job.data.answers else "labelled texts" if job.data.labelled else "running text"
    )
    if erasure.options.retrained:
        return f"The rows are read as {kind}, and the new model is {erasure.options.retrained}."
    if others := other_settings(job, old.folder()):
        notify(f"The old model's training_args.bin has other settings. To train as it was trained, add: {others}")
    how = f"a LoRA adapter of rank {job.finetune.lora_rank}" if job.finetune.lora_rank else "all weights"
    settings = " ".join(f"finetune.{key}={getattr(job.finetune, key):g}" for key in ("epochs", "lr", "batch_size"))
    return f"The other rows are read as {kind}. They train {how}, from {job.model.name}, with {settings}."


def _replaceable(erasure: Erasure, cleaned: Path) -> Record | None:
    """Return the record in the output folder. Refuse that folder unless all that would be replaced is our own."""
    out = erasure.options.out
    if not (record := read_record(out)):
        ours = {name: own for name, (own,) in written_in(out).items()}
        if erasure.options.retrained and ours and file_digest(cleaned) not in ours.values():
            raise UserError(
                f"{out / min(ours)} has other rows than these arguments leave. Give the same --accept and files."
            )
        theirs = outputs_in(out).items() - ours.items()
        if theirs or (out / RECORD).exists():
            raise UserError(f"{out / min(theirs, default=[RECORD])[0]} is in the way. Give a new folder with --out.")
        return None
    covered = {own.request.id for own in erasure.matched} | erasure.history.requests.keys()
    lost = [
        f"it has the request {own['id']}"
        for own in record["requests"]
        if own["verdict"] != UNMATCHED and own["id"] not in covered
    ]
    if record["data"]["before"]["sha256"] == file_digest(erasure.options.data):
        back = {row for own in record["requests"] for row in own["rows"]}.difference(
            *(own.rows for own in erasure.found)
        )
        lost += [f"the rows {runs_of(sorted(back)[:30])} would come back"] * bool(back)
    if faults := faults_in(out, record) or lost or ["it has a model"] * erasure.options.data_only:
        raise UserError(f"{out} holds an earlier erasure, which is not replaced, since {faults[0]}. Give a new --out.")
    return record


def _is_the_same(record: Record, erasure: Erasure) -> bool:
    models = {name: own for name, own in record["models"].items() if name != "after"}
    rows = {own["id"]: (own["rows"], [near["row"] for near in own["near_matches"]]) for own in record["requests"]}
    same_rows = all(rows.get(own.request.id) == (own.rows, [*own.near]) for own in erasure.found)
    known = rows.keys() <= {own.request.id for own in erasure.found} | erasure.history.requests.keys()
    return (
        same_rows
        and known
        and all(own == (record | {"models": models})[key] for key, own in erasure.described().items())
    )


def _outcome(record: Record, out: Path) -> Iterator[str]:
    yield ""
    for own in record["requests"]:
        before, after = (own["scores"].get(name) for name in ("before", "after"))
        losses = "" if None in (before, after) else f" Its loss on their rows went from {before:.2f} to {after:.2f}."
        still = f" Open near matches: {len(own['near_matches']):,}." * bool(own["near_matches"])
        yield f"{own['id']}: {own['verdict']}. {own['because']}{losses.replace('Its', 'The')}{still}"
    if kept := record["retained"]:
        same = f"On the remaining rows, a token's probability was {kept['before']} before, and is {kept['after']} now."
        yield f"WARNING: {kept['warning']}" if kept["warning"] else same
    if not record["models"]["after"]["files"]:
        yield f"No row was removed, so no model was written. The record is {out / PAGE}."
        return
    yield f"The model is {out / 'model'}, the data is in {out / 'data'}, and the record is {out / PAGE}."
    yield f"The record lists {len(record['copies'])} copies that still hold these people, such as the old model."


def _verify(out: Path) -> int:
    if not (record := read_record(out)):
        raise UserError(f"{out} has no {RECORD}. Give the folder that `erase --out` has written.")
    faults = faults_in(out, record)
    inputs: Sequence[tuple[str, Record]] = (
        ()
        if faults
        else (
            ("The base", record["models"]["base"]),
            ("The old model", record["models"]["before"]),
            ("The old data", record["data"]["before"]),
        )
    )
    for label, described in inputs:
        if state := state_of(described):
            terminal.say(f"{label} is still at {described['path']}, {state}.")
        if state == "changed" and label == "The base" and "adapter_config.json" in record["models"]["after"]["files"]:
            faults.append("the base under the new adapter has changed")
    if faults:
        terminal.say(f"{out} does NOT match its record: {'; '.join(faults)}.")
    else:
        terminal.say(
            f"All {len(record['files']) + 2} files in {out} match the record, whose digest is {record['digest']}."
        )
    return int(bool(faults))
