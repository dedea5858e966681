"""Whether this process was forked. OpenMP's workers do not survive a fork, and waiting for them hangs."""

import os

is_forked_child = False


def _mark_child() -> None:
    global is_forked_child
    is_forked_child = True


os.register_at_fork(after_in_child=_mark_child)
