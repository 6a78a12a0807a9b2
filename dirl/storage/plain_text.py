"""Escaping of user-supplied names for single-line output."""

import re


def escape_control_characters(text: str) -> str:
    """Return `text` with tabs, line breaks, terminal escapes and undecodable bytes as backslash escapes."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
