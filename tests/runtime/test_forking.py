import os
import signal
import threading
import time

import pytest
from support import normal

import fusewright as fw
from fusewright import ops

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def negation():
    x = ops.input("x", ["n"])
    return fw.Graph([x], -x)


def child_can_compile():
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(200)
            os._exit(int(fw.compile(negation(), cache=False)([1.0])[0] != -1))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_a_fork_while_another_thread_compiles():
    x, done = ops.input("x", [1, 16, 9, 9]), threading.Event()

    def keep_compiling():
        while not done.is_set():
            fw.compile(fw.Graph([x], ops.conv(x, normal(16, 16, 3, 3))), cache=False)

    (thread := threading.Thread(target=keep_compiling)).start()
    try:
        for delay in (0.02, 0.05, 0.1):
            time.sleep(delay)
            assert child_can_compile()
    finally:
        done.set(), thread.join()


def test_a_compile_may_itself_fork():
    outcomes = []
    rule = fw.rule(lambda x: -x)(lambda x: outcomes.append(child_can_compile()) or ops.relu(x) * -3.0)
    assert fw.compile(negation(), rules=[rule])([2.0])[0] == -6 and all(outcomes) and outcomes
