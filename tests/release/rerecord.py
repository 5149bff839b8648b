"""`make golden`: records the golden numbers anew, after a version was raised or a job or a measurement was added.

It refuses if a job's numbers have moved while none of its versions has, since a user's store would serve stale results.
"""

import contextlib
import io
import sys
import tempfile

from release import golden, jobs


def rerecord(names):
    """The lines that say why nothing was recorded, if nothing was."""
    recorded, refusals, changed = golden.recorded(), [], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(golden.unpack(folder)):
        found = {name: golden.compute(name) for name in names}
    for name, (values, versions) in found.items():
        old_values, old_versions = recorded.get(name, (values[:0], []))
        if versions == old_versions and (
            lines := golden.moved(golden.unrevised(old_values, golden.revisions()), values)
        ):
            refusals.append(f"{name}: {len(lines)} numbers moved and no version did, such as {lines[0]}")
        moved = [line.partition(": ")[0] for line in golden.moved(old_values, values)]
        changed[name] = old_values.drop(moved).combine_first(values).loc[values.index], versions
        if moved:
            print(f"{name}: these have moved: {', '.join(moved)}", file=sys.stderr)
    if not refusals:
        golden.record(recorded | changed)
    return refusals


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        refused = rerecord(sys.argv[1:] or jobs.GOLDEN)
    remedy = "Nothing was recorded. Undo the change, or raise a version as CONTRIBUTING.md says."
    sys.exit("\n".join([*refused, remedy]) if refused else 0)
