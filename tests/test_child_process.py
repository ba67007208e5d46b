"""What a child process imports."""

import subprocess
import sys

import ktransformers
from ktransformers.child_process import python_command


def test_it_has_our_path_but_not_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "added").mkdir()
    (tmp_path / "added/ours.py").touch()
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path / "added"), *sys.path])  # "" is there in a notebook
    command = python_command("import json, ours, ktransformers; print(ktransformers.__file__)")
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == ktransformers.__file__
