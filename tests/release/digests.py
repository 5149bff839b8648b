"""`make digests`: notes in each of our methods, metrics and attacks the digest of its source as it now stands."""

import re
from pathlib import Path

import unlearn_lab
from unlearn_lab.store.source import Source

PACKAGE = Path(unlearn_lab.__file__).parent


def noted_files():
    """Each file that notes a digest or must, with its source."""
    for path in sorted(PACKAGE.glob("*/[!_]*.py")):
        source = Source(f"unlearn_lab.{path.parent.name}.{path.stem}", path.read_bytes(), is_package=False)
        if path.parent.name in ("methods", "attacks") or source.noted is not None:
            yield path, source


if __name__ == "__main__":
    for path, source in noted_files():
        path.write_text(
            re.sub(r'(?m)^DIGEST = ".*"', f'DIGEST = "{source.digest(with_imports=False)}"', path.read_text())
        )
