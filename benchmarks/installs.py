"""Installs the last commit as users do, each time into a clean environment elsewhere, and chats with Granite there.

python benchmarks/installs.py python3.10 python3.11 python3.12 python3.13

The Pythons take an sdist, a wheel and a git URL in turn. Each downloads torch and builds the extension.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France?"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


class Environment:
    def __init__(self, python: str, folder: Path) -> None:
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)

    def start(self, program: str, *arguments: object, **options: object) -> subprocess.Popen:
        command = [self.folder / "venv/bin" / program, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT, text=True, **options)

    def run(self, program: str, *arguments: object) -> str:
        with self.start(program, *arguments, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
        assert process.returncode == 0, f"{program} {arguments} failed:\n{output}"
        return output

    def package(self, way: str) -> str:
        """What pip is given."""
        if way == "git URL":
            return f"git+{ROOT.as_uri()}"
        subprocess.run(["git", "clone", "-q", ROOT, self.folder / "clone"], check=True)
        self.run("pip", "install", "-q", "build")
        self.run("python", "-m", "build", f"--{way}", "--outdir", "dist", "clone")
        return str(*(self.folder / "dist").iterdir())


def check_server(environment: Environment, model: str) -> None:
    arguments = ["serve", model, "--port", 0, "--max-context", 512]
    with environment.start("ktransformers", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            url = next(found[1] for line in server.stdout if (found := re.search(r"at (http://\S+)/v1", line)))
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            assert b"page/main.js" in fetch(url).read() and fetch(f"{url}/page/main.js").read()
            body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 32, "temperature": 0}
            for route in ("v1/chat/completions", "v1/messages"):
                assert b"Paris" in fetch(f"{url}/{route}", json.dumps(body).encode()).read()
        finally:
            server.terminate()
    assert server.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--granite", default=GRANITE, help="another source of it, such as a GGUF's absolute path")
    arguments = parser.parse_args()

    print("| Python | From | torch | transformers |\n" + "|---" * 4 + "|")
    for python, way in zip(arguments.pythons, itertools.cycle(["sdist", "wheel", "git URL"])):
        with tempfile.TemporaryDirectory() as folder:
            environment = Environment(python, Path(folder))
            environment.run("pip", "install", "-q", "--no-compile", environment.package(way))
            versions = json.loads(environment.run("ktransformers", "doctor", "--json"))["versions"]
            assert "Paris" in environment.run("ktransformers", "chat", arguments.granite, "--prompt", QUESTION)
            check_server(environment, arguments.granite)
        print(f"| {versions['python']} | {way} | {versions['torch']} | {versions['transformers']} |", flush=True)


if __name__ == "__main__":
    main()
