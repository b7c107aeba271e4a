"""Reports and removes what an editor may add: carriage returns and a byte-order mark."""

from __future__ import annotations

import re

from trainguard.model.files import Document
from trainguard.model.findings import error, warning
from trainguard.shell import diagnostics
from trainguard.shell.evaluate.session import Session

# Where a carriage return breaks more than one command's last argument.
_BROKEN_BY_CR = r"(?m)(\A#!.*|\\|\b(then|do|fi|done|esac)|[{}]|^[ \t]*(cd |(export )?\w+=).*)\r$"


def normalize(
    session: Session, document: Document, *, batch: bool = False, sourced: bool = False
) -> Document:
    """Report both, and return the script as its author meant it, so that reading can go on."""
    text, name = document.text, document.start.file or "FILE"
    if text.startswith("\ufeff"):
        text = text[1:]
        if batch:
            effect = "sbatch does not see the #! line and refuses the script"
        else:
            effect = "bash treats the first line as a command that it cannot find"
        finding = (error if batch else warning)(
            f"The file starts with a byte-order mark, so {effect}.",
            "Save it as UTF-8 without a byte-order mark.",
            document.start,
        )
        session.report(diagnostics.BYTE_ORDER_MARK, finding)
    if "\r\n" in text:
        for number, line in enumerate(text.split("\n"), 1):
            code = line.strip() and ((line.startswith("#!") and not sourced) or "#" not in line)
            if line.endswith("\r") and (batch or code):
                if batch:
                    effect = "sbatch refuses the script"
                else:
                    effect = "bash keeps a carriage return in each line's last word"
                fatal = batch or (not sourced and re.search(_BROKEN_BY_CR, text))
                finding = (error if fatal else warning)(
                    f"The file has Windows (CRLF) line ends, so {effect}.",
                    f"Convert it: sed -i 's/\\r$//' {name}",
                    document.at(number),
                )
                session.report(diagnostics.CRLF, finding)
                break
        text = text.replace("\r\n", "\n")
    return document._replace(text=text)
