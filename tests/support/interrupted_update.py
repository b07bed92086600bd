"""Kill an update at every few of its changes to files, and run it again.

Arguments: a finished copy, "at once" or "two renames", and those of `interrupted.py`. The folder
then has a folder per kill, with the finished `copy` and with all that was there `after_kill`.
"""

import itertools
import shutil
import signal
import sys
from pathlib import Path

from interrupted import import_what_it_needs, run

from retime_nb.files import folders


def kill_and_resume(folder, fatal):
    """Whether the update was killed."""
    copy = shutil.copytree(old_copy, folder / "copy")
    status = run(copy, fatal)
    assert status in (0, -signal.SIGKILL)
    shutil.copytree(folder, folder.with_name("draft")).rename(folder / "after_kill")
    assert run(copy) == 0
    return status != 0


if __name__ == "__main__":
    old_copy = Path(sys.argv.pop(1))
    takes_two_renames = sys.argv.pop(1) == "two renames"
    if takes_two_renames:
        folders._exchange_at_once = lambda *_: False
    import_what_it_needs()
    for fatal in itertools.count(0, int(sys.argv[2])):
        if not kill_and_resume(Path(sys.argv[1]) / str(fatal), fatal):
            break
    if takes_two_renames:
        kill_and_resume(Path(sys.argv[1]) / "between", ("os.rename", "work/new"))
