"""Reads text files in any common encoding."""

import re
from pathlib import Path

import chardet

from dirl.data.formats.entry import Entry
from dirl.errors import DirlError, format_examples

# The encodings that spreadsheets and editors write.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp932", "gb18030", "cp949", "big5"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac_roman", "cp850"),
    "ascii",
)
_WORD = re.compile(r"[^\x00-/:-@\[-`{-\x7f]+")


def decode_text(content: bytes) -> tuple[str, str]:
    """Return the text of `content` and its detected encoding. Raise `UnicodeDecodeError` if it is not text."""
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    return content.decode(encoding), encoding


def read_text(entry: Entry, file: Path) -> str:
    """Return the decoded contents of `file`, and log it as used. Log a code page too, which is only an estimate."""
    entry.parse_log.used_files.add(str(file))
    try:
        text, encoding = decode_text(file.read_bytes())
    except UnicodeDecodeError:
        raise DirlError(f"{file} is not text in one known encoding. Save it as UTF-8.") from None
    if not (text.isascii() or encoding.lower().startswith("utf")):
        words = format_examples(sorted({word for word in _WORD.findall(text) if not word.isascii()}), 6)
        entry.parse_log.detected_encodings[str(file)] = f"{encoding}, which gives {words}"
    return text
