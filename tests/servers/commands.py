"""Several `t2g` commands in one new process, which loads its libraries once. Run as a program, this is that process."""

import io
import json
import sys
from contextlib import redirect_stderr
from pathlib import Path

from cluster.cli.entry import main
from tests.resumption import started

ROOT = Path(__file__).parents[2]


def run_commands(commands, env):
    """Each command's exit status and log."""
    as_text = json.dumps([[str(argument) for argument in command] for command in commands])
    with started(as_text, command=[sys.executable, "-m", __name__], env=env, cwd=ROOT) as process:
        status, out, err = process.finish(300)
    assert status == 0, err
    return json.loads(out.splitlines()[-1])


def _run(command):
    with redirect_stderr(io.StringIO()) as log:
        status = main(command)
    return status, log.getvalue()


if __name__ == "__main__":
    print(json.dumps([_run(command) for command in json.loads(sys.argv[1])]))
