"""A plugin that does what the pod's name says."""

import ctypes
import dataclasses
import json
import os
import subprocess
import time
from pathlib import Path

from criproxy.plugin import Accept, Decline, ResizePlugin


class Unruly(ResizePlugin):
    def judge(self, resize):
        match resize.pod.name:
            case "echo":
                Path(self.config["file"]).write_text(json.dumps(dataclasses.asdict(resize)))
            case "pid":
                return Decline(str(os.getpid()))
            case "raise":
                raise KeyError(resize.pod.annotations.get("token", "oops"))
            case "exit":
                os._exit(3)
            case "true":
                return True
            case "print":
                print("noise")
                os.write(1, b"noise\n")
            case "wait":
                Path(self.config["file"]).write_text(str(os.getpid()))
                while Path(self.config["file"]).exists():
                    time.sleep(0.01)
            case "command":
                child = subprocess.Popen(["sleep", "600"])
                return Decline(str(child.pid))
            case "seize":
                Path(self.config["file"]).write_text(str(os.getpid()))
                ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held
        return Accept()

    def learn(self, resize, outcome):
        if "outcomes" in self.config:
            with open(self.config["outcomes"], "a") as file:
                print(resize.new.cpu_limit, outcome.result, outcome.message, file=file)
