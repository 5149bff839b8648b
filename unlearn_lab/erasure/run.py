"""One erasure, from the rows that were found to the finished folder."""

import math
import re
import shlex
import uuid
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.attacks.table import attacks_named
from unlearn_lab.config import Job
from unlearn_lab.data.source import Source
from unlearn_lab.erasure import statements
from unlearn_lab.erasure.checks import Checks
from unlearn_lab.erasure.cleaned import lines_in, write_without
from unlearn_lab.erasure.files import Folder, copy_model, hashes_of
from unlearn_lab.erasure.history import History, entries_in
from unlearn_lab.erasure.people import People, people_in
from unlearn_lab.erasure.recipe import old_model, other_settings
from unlearn_lab.erasure.record import UNMATCHED, Record, write_record
from unlearn_lab.erasure.requests import without_people
from unlearn_lab.erasure.retraining import learned_the_questions, stage_of, write_model
from unlearn_lab.erasure.search import Corpus, Found, outside_of_rows, search
from unlearn_lab.errors import UserError, notify, without_tokens
from unlearn_lab.job.devices import described
from unlearn_lab.job.given import digest_of
from unlearn_lab.job.inputs import files_of
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.provenance import versions
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.repository import Repository
from unlearn_lab.pipeline import train_all
from unlearn_lab.store.entries import Store
from unlearn_lab.store.files import file_digest
from unlearn_lab.sweep.duration import STARTING, Speed, in_words
from unlearn_lab.sweep.memory import needs_of, require_room
from unlearn_lab.tasks.kinds import TASKS

_FOR_DECOYS = 0.15  # the tokens that each model reads in decoys, as a share of those that the retraining reads
_LEAST_WORK, _MOST_TOKENS = 5e11, 150_000  # bounds on those tokens: the first is times the model's parameters


@dataclass
class Erasure:
    options: Namespace
    job: Job
    source: Source
    corpus: Corpus
    found: Sequence[Found]
    history: History
    folder: Folder
    _masked: dict[str, str] = field(default_factory=dict)

    @property
    def matched(self) -> list[Found]:
        return [own for own in self.found if own.rows]

    @property
    def cleaned(self) -> Path:
        """The cleaned file's place in the folder. It has the input's name, unless that names a person."""
        name = self.options.data.name
        return Path(
            "data", name if self._private(name) == name else "train" + re.sub(r".*?((\.\w{2,7})?\.\w+)$", r"\1", name)
        )

    def write_data(self) -> Path:
        """Write the cleaned file into the draft, and refuse it if a person is left in what is no row."""
        removed, path = {number for own in self.found for number in own.rows}, self.folder.draft / self.cleaned
        write_without(self.source, self.corpus.rows, removed, path)
        kept = (words for number, words in enumerate(self.corpus.words) if number not in removed)
        if left := outside_of_rows(lines_in(self.source, path), kept, [own.request for own in self.found]):
            raise UserError(
                f"{self.source} has the person of {left[0]} outside its rows, as in a title, the header, a key or a "
                f"column with no name, at about line {left[1]}. Take it out, or give each column a name."
            )
        return path

    def estimate(self) -> str:
        """Say what the retraining will be, and about how much time and memory it and the checks will take."""
        people, setup = self._prepared(weights=False)
        stage, job = stage_of(Splits(setup), old_model(self.options)), setup.job
        rows, speed = people.inputs.tokens["retain"], Speed(setup)
        steps = job.finetune.epochs * math.ceil(len(rows) / people.share / job.finetune.batch_size)
        seconds = STARTING + speed.scoring(3 * (job.verdict.max_tokens or _MOST_TOKENS), rows)
        seconds += speed.relearning(setup, rows, 2)
        seconds += (
            0
            if self.options.retrained
            else speed.training(rows, job.finetune.batch_size, steps, job.finetune.lora_rank)
        )
        return f"It takes about {in_words(seconds)} {needs_of(setup, [stage])}."

    def run(self, replaced: Record | None) -> Record:
        """Retrain, test and write the record, in the folder's draft. `replaced` is the record that the folder has."""
        options, old, new = self.options, old_model(self.options), self.folder.draft / "model"
        supplied = options.retrained and Repository(options.retrained, key="--retrained ", beneath=options.base)
        results: dict[Found, Record] = {}
        targets = None
        origin, retained, job = "given" if supplied else "retrained" if self.matched else "unchanged", None, self.job
        if self.matched:
            people, setup = self._prepared(weights=True)
            job, digests = setup.job, self._digests(people)
            require_room(setup, [] if supplied else [stage_of(Splits(setup), old)])
            if supplied:
                copy_model(supplied.folder(), new)
            else:
                targets = self._retrain(setup, new)
            terminal.say("Testing the new model and the base for each person.")
            digests[str(new)] = digest_of(people.inputs, options.base, str(new))
            setup = replace(setup, store=Store(self.folder.checks, setup.store.command), given=digests)
            checks = Checks(setup, people, options.model, str(new), exact=not supplied)
            # The old model lacks those who were erased before, and they would weaken the tests of the others.
            for returning in (False, True):
                results |= checks.of(
                    [one for one in self.matched if (one.request.id in self.history.requests) == returning]
                )
            for own, scores in checks.scores(self.matched).items():
                results[own]["scores"] = scores
            added = Corpus([{"text": token} for token in ("", *people.inputs.tokenizer.get_added_vocab())])
            for own, again in zip(self.found, search(added, [own.request for own in self.found]), strict=True):
                if again.rows and own in results:
                    results[own] |= {
                        "verdict": "remembered",
                        "because": "The tokenizer has an added token that names this person.",
                    }
            retained = statements.retained(checks.retained(), job, other_settings(job, old.folder()), not supplied)
        elif self.history.record or supplied:
            for files in (one for one in (files_of(job.model), old, supplied) if one and not Path(one.name).is_dir()):
                files.weights(TASKS[job.model.kind].auto, files.config())  # this fetches its files from the Hub
            copy_model((supplied or old).folder(), new)
        record: Record = self.described() | {
            "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "versions": versions(),
        }
        record["models"]["after"] = {
            "path": self._path(options.out / "model"),
            "origin": origin,
            "targets": targets,
            "files": hashes_of(new),
        }
        record |= {"requests": self._requests(results, record, replaced), "retained": retained}
        attacks = [kind.noun or kind.phrase for kind in attacks_named(job.verdict.tests) if not kind.needs_references]
        record |= statements.tests(attacks, origin, any(own.get("base_knows") is not None for own in results.values()))
        earlier = self.history.record["copies"] if self.history.record else ()
        copies = statements.copies(record, options.requests, old.folder(), earlier)
        record["copies"] = [own | {"path": self._private(own["path"])} for own in copies]
        return write_record(record, self.folder.draft)

    def described(self) -> Record:
        """Describe the inputs and the cleaned file. An erasure with the same description and rows is the same."""
        options, removed = self.options, {number for own in self.found for number in own.rows}
        given = {"base": files_of(self.job.model), "before": old_model(options)}
        given |= {"given": Repository(options.retrained, beneath=options.base)} if options.retrained else {}
        cleaned = self.cleaned
        files = {"before": (options.data, options.data), "after": (options.out / cleaned, self.folder.draft / cleaned)}
        counts = {"before": len(self.corpus.rows), "after": len(self.corpus.rows) - len(removed)}
        return {
            "command": shlex.join(["python", "-m", "unlearn_lab", "erase", *map(self._private, options.typed)]),
            "settings": {"seed": self.job.seed, "finetune": self.job.finetune.model_dump()},
            "data": {
                name: {"path": self._path(path), "sha256": file_digest(content), "rows": counts[name]}
                for name, (path, content) in files.items()
            },
            "models": {
                name: {"path": self._path(own.name), "files": hashes_of(own.folder())} for name, own in given.items()
            },
        }

    def _retrain(self, setup: Setup, out: Path) -> str:
        """Train the new model, write it to `out`, and return which of a row's tokens were its targets."""
        targets, how, asked = "all", "", self.options.targets
        questions_too = learned_the_questions(setup.inputs, self.options.model, setup.device)
        if setup.job.data.answers:
            targets = asked or ("all" if questions_too else "answers")
            how = ", with the loss on " + ("the questions too" if targets == "all" else "the answers alone")
            how += ", as the old model seems to have had it (see --targets)" * (not asked)
        terminal.say(f"Retraining on {described(setup.devices)}{how}.")
        train_all(stage := stage_of(Splits(setup), old_model(self.options), bool(how) and targets == "all"))
        write_model(stage, old_model(self.options), out)
        return targets

    def _prepared(self, weights: bool) -> tuple[People, Setup]:
        """Load the inputs, and fit the checks' size and the time between saves to the retraining's."""
        people, job = people_in(self.job, self.source, self.corpus.rows, self.found, weights), self.job
        parameters = sum(parameter.numel() for parameter in people.inputs.base.template.parameters())
        trained = (
            job.finetune.epochs * int(people.inputs.tokens["retain"].columns["attention_mask"].sum()) / people.share
        )
        tokens = int(min(max(_FOR_DECOYS * trained, _LEAST_WORK / parameters), _MOST_TOKENS))
        tokens_of = {"max_tokens": job.verdict.max_tokens or (None if self.options.retrained else tokens)}
        minutes = {"save_every_minutes": min(max(parameters / 5e7, 0.1), job.trainer.save_every_minutes)}
        changes = {
            "verdict": job.verdict.model_copy(update=tokens_of),
            "trainer": job.trainer.model_copy(update=minutes),
        }
        return people, prepare(job.model_copy(update=changes), uuid.uuid4().hex, weights=weights, inputs=people.inputs)

    def _digests(self, people: People) -> dict[str, str]:
        """Check, before anything trains, that the given models are of the base's kind."""
        base, old = self.options.base, self.options.model
        digests = {own: digest_of(people.inputs, base, own) for own in (base, old, self.options.retrained) if own}
        if digests[old] == digests[base]:
            raise UserError("--base has the weights of --model. Give the model from before you trained on your file.")
        stated = old_model(self.options).stated_base()
        if stated and Path(stated).resolve() != Path(base).expanduser().resolve():
            notify(f"The adapter names {stated} as its base. It is put on --base {base}, which must be that model.")
        return digests

    def _requests(self, results: dict[Found, Record], record: Record, replaced: Record | None) -> list[Record]:
        history, now = self.history, {own.request.id: own for own in self.found}
        origin, base = record["models"]["after"]["origin"], record["models"]["base"]["files"]
        same_recipe = origin == "retrained" and bool(
            history.record and history.record["models"]["base"]["files"] == base
        )
        entries = []
        for name in dict.fromkeys([*history.requests, *now]):
            own, earlier = now.get(name), history.earlier(name) + (entries_in(replaced, name) if replaced else [])
            entry: Record = {"id": name, "rows": own.rows if own else [], "verdict": UNMATCHED}
            entry |= {"because": "No row matches this request, so nothing was removed for it.", "p": None}
            entry |= {"base_knows": None, "scores": {}, "accepted": own.accepted if own else []}
            near = own.near.items() if own else ()
            entry["near_matches"] = [
                {"row": row, "column": self._private(n.column), "reason": n.reason} for row, n in near
            ]
            entry["earlier"] = [*{one["record"]: one for one in earlier}.values()]
            if own in results:
                entry |= results[own]
            elif name in history.requests:
                entry |= history.carried(name, origin == "unchanged", same_recipe)
            entries.append(entry)
        return entries

    def _path(self, location: str | Path) -> str:
        is_local = isinstance(location, Path) or Path(location).expanduser().exists()
        return self._private(str(Path(location).expanduser().resolve()) if is_local else str(location))

    def _private(self, text: str) -> str:
        if text not in self._masked:
            self._masked[text] = without_people(without_tokens(text), [own.request for own in self.found])
        return self._masked[text]
