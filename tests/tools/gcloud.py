"""A fake `gcloud compute tpus`. Each worker's home is a directory under $CLOUD.

It accepts only the flags that gcloud's reference lists for each command. These files under $CLOUD
control it:

    state: The TPU's state. Absent if there is no TPU.
    queue: The next states of the queued resource. Each `list` consumes one, except the last.
    failures: Commands, such as `list` or `follow`. Each entry makes one call fail.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATE, QUEUE, FAILURES = CLOUD / "state", CLOUD / "queue", CLOUD / "failures"
WORKERS = [CLOUD / "workers" / name for name in "01"]
RESOURCE_NAME = "projects/p/locations/z/resources/tpu"
ARGUMENTS_BY_COMMAND = {
    "tpu-vm list": ["--format"],
    "tpu-vm create": ["name", "--accelerator-type", "--version"],
    "tpu-vm delete": ["name"],
    "tpu-vm start": ["name"],
    "tpu-vm scp": ["archive", "script", "name", "--worker"],
    "tpu-vm ssh": ["name", "--worker", "--command", "--ssh-flag"],
    "queued-resources list": ["--format"],
    "queued-resources create": ["name", "--accelerator-type", "--runtime-version", "--node-id"],
    "queued-resources delete": ["name"],
}


def create_tpu():
    for worker in WORKERS:
        worker.mkdir(parents=True)
    STATE.write_text("READY")


def list_queued_resources():
    if not QUEUE.exists():
        return []
    state, *next_states = QUEUE.read_text().split()
    if next_states:
        QUEUE.write_text(" ".join(next_states))
    if state == "ACTIVE" and not STATE.exists():
        create_tpu()
    return [{"name": RESOURCE_NAME, "state": {"state": state}}]


def list_tpus():
    if not STATE.exists():
        return []
    endpoints = [{} for _ in WORKERS]
    return [{"name": RESOURCE_NAME, "state": STATE.read_text(), "networkEndpoints": endpoints}]


assert sys.argv[1:3] == ["compute", "tpus"]
group, command = sys.argv[3:5]
is_queued = group == "queued-resources"
parser = argparse.ArgumentParser(allow_abbrev=False)
for name in (*ARGUMENTS_BY_COMMAND[f"{group} {command}"], "--zone", "--project"):
    parser.add_argument(name)
parser.add_argument("--quiet", action="store_true")
if command == "create":
    parser.add_argument("--spot", action="store_true")
if command == "delete" and is_queued:
    parser.add_argument("--force", action="store_true", required=True)
flags = parser.parse_args(sys.argv[5:])
operation = flags.command.split()[2] if command == "ssh" else command
with (CLOUD / "calls").open("a") as calls:
    print(operation, file=calls)

failures = FAILURES.read_text().split() if FAILURES.exists() else []
if operation in failures:
    failures.remove(operation)
    FAILURES.write_text(" ".join(failures))
    sys.exit(255)

if command == "list":
    print(json.dumps(list_queued_resources() if is_queued else list_tpus()))
elif command == "create" and is_queued:
    assert not QUEUE.exists()
    QUEUE.write_text("WAITING_FOR_RESOURCES WAITING_FOR_RESOURCES ACTIVE")
elif command == "create":
    create_tpu()
elif command == "delete":
    assert is_queued == QUEUE.exists()
    QUEUE.unlink(missing_ok=True)
    STATE.unlink(missing_ok=True)
    shutil.rmtree(CLOUD / "workers", ignore_errors=True)
elif not STATE.exists() or STATE.read_text() != "READY":
    sys.exit(1)
elif command == "scp":
    if flags.worker == "all":
        sys.exit("The SSH agent does not hold the key")
    shutil.copy(flags.archive, WORKERS[int(flags.worker)])
    shutil.copy(flags.script, WORKERS[int(flags.worker)])
else:
    shells = [
        subprocess.Popen(flags.command, shell=True, cwd=home, env=os.environ | {"HOME": str(home)})
        for home in (WORKERS if flags.worker == "all" else [WORKERS[int(flags.worker)]])
    ]
    sys.exit(max(shell.wait() for shell in shells))
