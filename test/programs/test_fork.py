"""A child that is forked while other threads are in a loss, as a data loader's worker is."""

import os
import signal
import subprocess
import sys
import threading

import torch
import torch.nn.functional as F

import flashloss
from routes import one_pass

FORKS = 150


def every_kind_of_call():
    """Those that guess, that are counted as fused, and that are counted as falling back."""
    x, target = torch.ones(2, 3, requires_grad=True), torch.zeros(2, dtype=torch.int64)
    F.cross_entropy(x, target, label_smoothing=-0.1)
    F.binary_cross_entropy_with_logits(x, x)
    flashloss.linear_cross_entropy(x, x, target)
    flashloss.stats()
    return [F.cross_entropy(x, target) for _ in range(8)][-1].item()


def fork_beside_busy_threads():
    expected, done = every_kind_of_call(), threading.Event()

    def keep_busy():
        while not done.is_set():
            every_kind_of_call()

    threads = [threading.Thread(target=keep_busy) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for count in range(FORKS):
            child = os.fork()
            if child == 0:
                signal.alarm(20)
                try:
                    os._exit(every_kind_of_call() != expected)
                finally:
                    os._exit(2)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == 0, f"child {count} {'hung' if status == -signal.SIGALRM else status}"
    finally:
        done.set()
    assert flashloss.stats()["cross_entropy_loss"]["fused"] > FORKS


def test_a_forked_child_can_call_a_loss():
    # In a process of its own, which has neither a GPU context nor OpenMP threads to lose.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    with flashloss.enabled("cpu"), one_pass():
        fork_beside_busy_threads()
