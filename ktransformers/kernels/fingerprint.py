"""Identifies a state of the C++ source. setup.py runs this file by itself, and builds the answer into the extension."""

import hashlib
from pathlib import Path


def source_files(folder: Path) -> list[Path]:
    # An editor's lock file is hidden, and may be a dangling link.
    return sorted(path for path in folder.rglob("[!.]*") if path.suffix in (".cpp", ".h", ".py"))


def fingerprint(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_files(folder))).hexdigest()[:16]
