"""Carries the requests of an earlier erasure forward."""

from collections.abc import Sequence
from pathlib import Path

from unlearn_lab.erasure.checks import FOUND
from unlearn_lab.erasure.files import RECORD, hashes_of
from unlearn_lab.erasure.record import UNMATCHED, Record, is_intact, read_record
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

    def require_searched(self, found: Sequence[Found], data_hash: str) -> None:
        """Refuse new data while an earlier person cannot be looked for in it, since they would be trained on again."""
        lacking = sorted(self.requests.keys() - {own.request.id for own in found})
        if lacking and self.record and data_hash != self.record["data"]["after"]["sha256"]:
            raise UserError(
                f"The earlier request {lacking[0]} is not in the requests file, so --data cannot be searched for that "
                "person. Keep all earlier rows in the requests file, or give the cleaned file as --data."
            )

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
    return own["earlier"] + ([now | {key: own[key] for key in ("rows", "verdict")}] if own["rows"] else [])
