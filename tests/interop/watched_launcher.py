"""The `retime` command, noting which frames reach LeRobot's training loop."""

import json
import os
from pathlib import Path

from lerobot.scripts import lerobot_train

from retime_nb.cli.app import main

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
cycle = lerobot_train.cycle


def watched(loader):
    for batch in cycle(loader):
        with Path(f"seen{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            print(json.dumps(batch["index"].tolist()), file=file)
        with Path("actions.jsonl").open("a") as file:
            print(json.dumps(batch["action"].tolist()), file=file)
        yield batch


lerobot_train.cycle = watched
if __name__ == "__main__":  # a spawned worker imports this file
    main()
