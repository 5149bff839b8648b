"""Carries the requests of an earlier erasure forward."""

import json
from collections.abc import Sequence
from pathlib import Path

from unlearn_lab.erasure.checks import FOUND
from unlearn_lab.erasure.files import RECORD, hashes_of
from unlearn_lab.erasure.record import UNMATCHED, Record, is_intact, read_record, runs_of
from unlearn_lab.erasure.search import Found
from unlearn_lab.errors import UserError, notify


class History:
    """Holds the `record` beside the old model, if that is the model which it describes, and its `requests` by id."""

    def __init__(self, model: str | None) -> None:
        folder = Path(model or "").expanduser().resolve()
        self.record = read_record(folder.parent) if model and folder.is_dir() else None
        if self.record and not is_intact(self.record):
            raise UserError(f"{folder.parent / RECORD} has been edited, so it cannot be carried forward. Restore it.")
        if self.record and self.record["models"]["after"]["files"] != hashes_of(folder):
            notify(
                f"{model} is not the model of {folder.parent / RECORD}, so no request is carried forward from there."
            )
            self.record = None
        earlier = self.record["requests"] if self.record else ()
        self.requests = {own["id"]: own for own in earlier if own["verdict"] != UNMATCHED}

    @property
    def settings(self) -> list[str]:
        """The overrides with which the old model was retrained, if this command did that."""
        if not self.record or self.record["models"]["after"]["origin"] != "retrained":
            return []
        return [f"finetune.{key}={json.dumps(own)}" for key, own in self.record["settings"]["finetune"].items()]

    def require_searched(self, found: Sequence[Found], data_hash: str) -> None:
        """Refuse new data while an earlier person cannot be looked for in it, since they would be trained on again."""
        for own in found:
            before = (one for one in self.earlier(own.request.id) if one["data"] == data_hash)
            if lost := sorted({row for one in before for row in one["rows"]} - {*own.rows, *own.near}):
                raise UserError(
                    f"The request {own.request.id} no longer matches the rows {runs_of(lost[:30])}, which were "
                    "erased for it from this file. Keep the earlier requests as they were, and give new people new ids."
                )
        lacking = sorted(self.requests.keys() - {own.request.id for own in found})
        if lacking and self.record and data_hash != self.record["data"]["after"]["sha256"]:
            raise UserError(
                f"The earlier request {lacking[0]} is not in the requests file, so --data cannot be searched for that "
                "person. Keep all earlier rows in the requests file, or give the cleaned file as --data."
            )

    def choices(self, found: Sequence[Found], data_hash: str, given: Sequence[str]) -> list[str]:
        """Return the near matches that were accepted before in this same file, as `--accept` takes them.

        In another file their rows are unknown, so the user must decide again, or the person would be trained on.
        """
        choices = []
        for own in (own for own in found if own.near):
            name, accepted = own.request.id, [one for one in self.earlier(own.request.id) if one["accepted"]]
            rows = {row for one in accepted if one["data"] == data_hash for row in one["accepted"]}
            choices += [f"{name}:{row}" for row in rows & own.near.keys()]
            known = rows or (self.record and data_hash == self.record["data"]["after"]["sha256"])
            if accepted and not known and not any(f"{choice}:".startswith(f"{name}:") for choice in given):
                raise UserError(
                    f"You accepted near matches for {name} before, and this file has some too, in the rows "
                    f"{runs_of([*own.near][:30])}. Add --accept {name}, --accept {name}:ROW or --accept {name}:none."
                )
        return choices

    def earlier(self, name: str) -> list[Record]:
        """List the erasures that have removed rows for the request with this id."""
        return entries_in(self.record, name) if self.record else []

    def carried(self, name: str, same_model: bool, same_recipe: bool) -> Record:
        """Return the verdict of an earlier request that has no rows now, so that no test can run.

        It stands for the `same_model`. With the `same_recipe`, the new model is again trained from the same base
        without the person's rows, so all that came from the base or from its lack of them stands too.
        """
        own, date = self.requests[name], self.earlier(name)[-1]["date"][:10]
        stands = same_model or (same_recipe and (own["verdict"] not in FOUND or own["base_knows"]))
        because = f"Carried forward: this person's rows were removed on {date}, and the data has none now. "
        because += "The verdict is the one from then." if stands else "The new model could not be tested for them."
        kept = {key: own[key] for key in ("verdict", "base_knows")}
        return {"because": because} | (kept if stands else {"verdict": "undecided"})


def entries_in(record: Record, name: str) -> list[Record]:
    """Describe each erasure of a request's rows, up to and including that of this record."""
    own: Record = next((own for own in record["requests"] if own["id"] == name), {"earlier": [], "rows": []})
    now = {"date": record["date"], "record": record["digest"], "data": record["data"]["before"]["sha256"]}
    return own["earlier"] + ([now | {key: own[key] for key in ("rows", "accepted", "verdict")}] if own["rows"] else [])
