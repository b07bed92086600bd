"""Kill a command at every few of its changes to files, and run it again.

Arguments: a folder, the stride, and the command, where TARGET is a new folder in that one.
The folder then has a finished target per kill, and this prints how each looked after its kill.
"""

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from retime_nb.cli.app import main


def run(target, fatal=None, at_the_end=lambda: None):
    """Run the command in a child that is killed at its change number `fatal`.

    Instead of a number, that may be an event and the end of its path.
    """
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = itertools.count()

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        changing = writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if not changing or "__pycache__" in str(details):
            return
        if isinstance(fatal, tuple):
            is_fatal = event == fatal[0] and str(details[0]).endswith(fatal[1])
        else:
            is_fatal = next(changes) == fatal
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    os.dup2(2, 1)
    try:
        main([str(target) if argument == "TARGET" else argument for argument in sys.argv[3:]])
    except SystemExit as stop:
        at_the_end()
        os._exit(stop.code or 0)
    os._exit(99)


def import_what_it_needs():
    """Imports are most of a small run, so they are done once, before the children are forked."""
    with tempfile.TemporaryDirectory() as folder:
        names = Path(folder, "modules")
        run(Path(folder, "target"), at_the_end=lambda: names.write_text(" ".join(sys.modules)))
        for name in names.read_text().split():
            with contextlib.suppress(ImportError):  # some are made by others, and have no file
                importlib.import_module(name)


if __name__ == "__main__":
    import_what_it_needs()
    looks = {}
    for fatal in itertools.count(0, int(sys.argv[2])):
        target = Path(sys.argv[1]) / str(fatal)
        if (status := run(target, fatal)) == 0:
            break
        assert status == -signal.SIGKILL
        files = (path for path in target.rglob("*") if path.is_file())
        looks[fatal] = [path.relative_to(target).as_posix() for path in files]
        assert run(target) == 0
    print(json.dumps(looks))
