"""Inspects processes through /proc, and kills a process at a chosen function call."""

import os
import pkgutil
import signal
from contextlib import suppress
from pathlib import Path


def list_descendants(parent_pid):
    pids = []
    for children_file in Path(f"/proc/{parent_pid}/task").glob("*/children"):
        with suppress(OSError):
            for child_pid in map(int, children_file.read_text().split()):
                pids += [child_pid, *list_descendants(child_pid)]
    return pids


def is_running(pid):
    """Return whether process ``pid`` exists and is not a zombie."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def install_kill_hook(owner_path, function_name, call_number, before):
    """Wrap a function so that it kills this process: see ``tests.project.kill_at_call``."""
    owner = pkgutil.resolve_name(owner_path)
    original = getattr(owner, function_name)
    call_count = 0

    def call_and_kill(*arguments, **keywords):
        nonlocal call_count
        call_count += os.path.exists("armed")
        is_due = call_count == call_number
        if is_due and before:
            os.kill(os.getpid(), signal.SIGKILL)
        result = original(*arguments, **keywords)
        if is_due:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, function_name, call_and_kill)
