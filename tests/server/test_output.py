"""Nothing that reads the server's output, or has stopped reading it, can hold the server up."""

import os
import re
import signal

import httpx2
import pytest

from ktransformers.cli.terminal import MAX_BYTES, NonBlockingWriter
from tests.server.conftest import steered_server
from tests.server.support import PATIENCE, wait_for


@pytest.mark.parametrize("is_blocking", [True, False])
def test_lines_beyond_the_queue_are_counted_in_their_place(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    writer, lines = NonBlockingWriter(writing), [f"{number:099}\n".encode() for number in range(3 * MAX_BYTES // 100)]
    for line in lines:
        writer.write(line)
    with open(reading, "rb") as pipe:
        kept = 0
        while (line := pipe.readline()) == lines[kept]:
            kept += 1
        assert line == f"warning: {len(lines) - kept} lines were dropped, as nothing read them.\n".encode()
        assert MAX_BYTES - 100 <= 100 * kept <= 2 * MAX_BYTES  # with what the pipe holds
        writer.write(b"later\n")
        assert pipe.readline() == b"later\n"
    os.close(writing)


@pytest.mark.parametrize("reader", ["stalls", "leaves"])
def test_the_server_answers_and_stops_whatever_its_reader_does(thinker, tmp_path, reader):
    server = steered_server(thinker, tmp_path)
    (tmp_path / "log").unlink()
    os.mkfifo(tmp_path / "log")
    server.process.start()
    try:
        with open(tmp_path / "log") as pipe:
            url = next(found[1] for line in pipe if (found := re.search(r"at (http://\S+)/v1", line)))
            if reader == "leaves":
                pipe.close()
            (tmp_path / "chatter").touch()
            with httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                for _ in range(2):
                    assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200
                assert http.get("/health").status_code == 200
            server.signal(signal.SIGTERM)
            wait_for(lambda: not server.process.is_alive())
        assert server.process.exitcode == 0
    finally:
        server.process.kill()
