"""Runs test programs in a new interpreter."""

import os
import subprocess
import sys
from pathlib import Path

PRELUDE = f"""
import os, signal, sys, threading, traceback, torch, isonorm
from concurrent.futures import ThreadPoolExecutor
sys.path.append({str(Path(__file__).parents[1])!r})

def run_in_child(function, *args):
    # Forking isolates each case from the others without importing PyTorch again.
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        try:
            function(*args)
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert (status := os.waitpid(pid, 0)[1]) == 0, (function.__name__, args, status)

def check_rms_norm(width=4):
    assert isonorm.rms_norm(torch.full((width,), 3.0), eps=0.0).tolist() == [1.0] * width
"""


def run_python(source, **environment):
    """Return the standard output of `source`, which runs after `PRELUDE` with extra environment variables."""
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + source]
    process = subprocess.run(
        command, env=os.environ | environment, check=False, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
