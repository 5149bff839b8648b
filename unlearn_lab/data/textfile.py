"""A text file's lines, whatever its encoding, without holding the file in memory."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from charset_normalizer import from_bytes

from unlearn_lab.errors import UserError, notify

MAX_ROW = 20_000_000  # characters: several times the longest novel
_BLOCK = 2**20
_UTF16 = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_UTF8 = rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"  # accents and quotes: as Windows-1252, they spell no word


def open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"))


class TextFile:
    """Can be iterated over more than once. Every line end becomes `\\n`. A line is at most `longest` characters."""

    def __init__(self, path: Path, longest: int = MAX_ROW) -> None:
        self.path, self.longest = path, longest
        self.encoding = self._encoding()

    def __iter__(self) -> Iterator[str]:
        with io.TextIOWrapper(open_bytes(self.path), self.encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(self.longest + 2), ""), start=1):
                if "\0" in line:
                    raise UserError(
                        f"{self.path}, line {number}: it holds NUL bytes, so it is not text. Save it as UTF-8."
                    )
                if len(line) > self.longest + line.endswith("\n"):
                    raise too_long(f"{self.path}, line {number}", self.longest)
                yield line

    def whole(self, most: int = MAX_ROW) -> str:
        text = io.StringIO()
        for line in self:
            if text.tell() + text.write(line) > most:
                raise too_long(str(self.path), most)
        return text.getvalue()

    def _encoding(self) -> str:
        decoder, unbroken = codecs.getincrementaldecoder("utf-8")(), 0
        with open_bytes(self.path) as file:
            first = block = file.read(_BLOCK)
            try:
                while block and unbroken <= 4 * self.longest:  # beyond that, reading the line will refuse it
                    decoder.decode(block)
                    unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
                    block = file.read(_BLOCK)
                decoder.decode(b"", final=not block)
                return "utf-8-sig"
            except UnicodeDecodeError:
                if re.search(_UTF8, first + block) and not first.startswith(_UTF16):
                    raise self._stray_byte() from None
                match = from_bytes(block or first, cp_isolation=["utf_16", "cp1252"], threshold=1.0).best()
        encoding = "utf_16" if first.startswith(_UTF16) else match and match.encoding
        if encoding not in ("utf_16", "cp1252"):
            raise UserError(f"{self.path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
        notify(f"{self.path} is not UTF-8: read it as {encoding}.")
        return str(encoding)

    def _stray_byte(self) -> UserError:
        with open_bytes(self.path) as file:
            line = next(n for n, data in enumerate(file, start=1) if data.decode(errors="ignore").encode() != data)
        return UserError(
            f"{self.path}, line {line}: it is not UTF-8, though other text in the file is. Mend that line."
        )


def too_long(where: str, most: int = MAX_ROW) -> UserError:
    return UserError(f"{where}: it is over the limit of {most:,} characters. Split it into shorter rows.")
