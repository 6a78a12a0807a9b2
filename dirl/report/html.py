"""Rendering of a template to one self-contained file. User text is escaped, and the page can make no requests."""

import base64
import shlex
import subprocess
import sys
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from dirl.storage.files import write_bytes
from dirl.storage.plain_text import escape_control_characters


def write_page(file: Path, template: str, **context: object) -> None:
    environment = Environment(
        loader=PackageLoader("dirl.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": lambda fraction: "–" if fraction is None else f"{fraction:.1%}",
        "thousands": "{:,}".format,
        "data_url": encode_data_url,
        "command": subprocess.list2cmdline if sys.platform == "win32" else shlex.join,
    }
    write_bytes(file, environment.get_template(template).render(context).encode())


def encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
