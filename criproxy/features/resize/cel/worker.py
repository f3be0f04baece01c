"""The process that evaluates one costly expression: JSON in on standard input, and out on standard output."""

import json
import math
import resource
import sys

from criproxy.features.resize.cel.errors import EvaluationError
from criproxy.features.resize.cel.program import Bindings, Program

MAX_BYTES = 512 * 2**20
MAX_TEXT = 4096


def main() -> None:
    request = json.load(sys.stdin)
    program = Program(request["source"], str) if request["is_text"] else Program(request["source"], bool)
    # The daemon stops it sooner. The limit on time is for a daemon that was killed.
    seconds = math.ceil(request["seconds"]) + 5
    for limit, value in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, MAX_BYTES)):
        resource.setrlimit(limit, (value, value))
    print(flush=True)
    try:
        result = program.evaluate(Bindings(request["values"]))
        json.dump({"value": result.strip()[:MAX_TEXT] if isinstance(result, str) else result}, sys.stdout)
    except EvaluationError as error:
        json.dump({"error": str(error)[:MAX_TEXT], "unbound": error.unbound}, sys.stdout)


if __name__ == "__main__":
    main()
