"""`make lock`: declare that the package's source of today computes what the stored keys stand for.

It writes each module's fingerprint to unlearn_lab/store/code.lock, and runs the golden jobs. If a job's numbers have
moved and its keys have not, a user's store would serve stale results, so the lock is put back as it was.
"""

import contextlib
import io
import json
import sys
import tempfile

from release import golden, jobs

from unlearn_lab.store.code import LOCK, is_keyed
from unlearn_lab.store.source import Source


def fingerprints():
    """None for a module that changes no number. A method with no golden job is left out, and so counts as a user's."""
    root, found = LOCK.parents[2], {}
    for path in sorted(LOCK.parents[1].rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if path.parent.name != "methods" or path.stem in (
            "__init__",
            "build",
            "method",
            "answers",
            "gradients",
            *jobs.METHODS,
        ):
            source = Source(name, path.read_bytes(), path.stem == "__init__")
            found[name] = source.fingerprint if is_keyed(name) else None
    return found


def relock(names):
    """The lines that say why the lock stays as it was, if it does."""
    before, recorded, refusals = LOCK.read_text(), golden.recorded(), ["The golden jobs did not run to their end."]
    LOCK.write_text(json.dumps(fingerprints(), indent=1) + "\n")
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(golden.unpack(folder)):
            found = {name: golden.compute(name) for name in names}
        refusals, changed = [], {}
        for name, (values, keys) in found.items():
            old_values, old_keys = recorded.get(name, (values[:0], None))
            kept = golden.unrevised(old_values, golden.revisions())
            if keys == old_keys and (lines := golden.moved(kept, values)):
                refusals.append(f"{name}: {len(lines)} numbers moved under the same keys, such as {lines[0]}")
            if keys != old_keys or len(values) != len(old_values) or golden.moved(old_values, values):
                same = old_values.drop([line.partition(": ")[0] for line in golden.moved(old_values, values)])
                changed[name] = same.combine_first(values).loc[values.index], keys
                print(f"{name}: {len(old_values) - len(same)} of its numbers are recorded anew.", file=sys.stderr)
        if changed and not refusals:
            golden.record(recorded | changed)
    finally:
        if refusals:
            LOCK.write_text(before)
    return refusals


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        refused = relock(sys.argv[1:] or jobs.GOLDEN)
    remedy = "The lock is unchanged. Undo the change, or declare a correction as docs/store.md says."
    sys.exit("\n".join([*refused, remedy]) if refused else 0)
