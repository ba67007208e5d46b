"""`make gpu`: everything that only a real GPU can show, in one report.

The process that runs the steps imports neither torch nor ktransformers, so nothing that they do can hang or end it.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
