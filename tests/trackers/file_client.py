"""A tracker that is a file of JSON lines. Its process starts much faster than a real client's."""

import json
import os
import time

from stoker._trackers.client import Client


class FileClient(Client):
    """It fails while a file `down` lies beside its own, and hangs while there is a `silent`."""

    def open(self, run, options):
        self.file, self.run = options["file"], run
        self.write("open", [run.config, run.origin, os.getpid()])
        return f"{self.file} {run.id}"

    def lacks_from(self):
        lost = self.file.with_name("lost")
        return int(lost.read_text()) if lost.exists() else None

    def log(self, rows):
        self.write("log", rows)

    def set_findings(self, findings):
        self.write("findings", findings)

    def close(self, state):
        self.write("close", state)

    def write(self, method, value):
        while self.file.with_name("silent").exists():
            time.sleep(0.01)
        if self.file.with_name("down").exists():
            raise ConnectionError("http://me:secret@127.0.0.1 is down")
        with self.file.open("a") as file:
            file.write(json.dumps([self.run.id, method, value], default=repr) + "\n")
