"""The level and format of logs. Each case is a process, as logging is global to one."""

import json
import os
import subprocess
import sys

NOISY = """
import logging, subprocess, sys, threading, warnings
from manyrail.utils.logs import configure_logging

def library(name):
    logger = logging.getLogger(name)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    return logger

early = library("early")
configure_logging("warning", "json")
logging.getLogger("manyrail.x").info("too low")
early.warning("imported before")
library("late").warning("imported after")
logging.getLogger("bare").warning("two\\nlines")
warnings.warn("deprecated")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
child = "from manyrail.utils.logs import *; configure_logging(source='replica 1'); "
subprocess.run([sys.executable, "-c", child + "logger.info('too low'); logger.error('child')"])
raise KeyError("last")
"""


def stderr_of(script, **env):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stderr


def test_all_that_a_process_and_its_children_log_is_json():
    early, late, bare, warning, thread, child, last = map(json.loads, stderr_of(NOISY).splitlines())
    assert [early["logger"], late["logger"], bare["message"]] == ["early", "late", "two\nlines"]
    assert "UserWarning: deprecated" in warning["message"]
    assert "ZeroDivisionError" in thread["exception"]
    assert (child["source"], child["message"], child["level"]) == ("replica 1", "child", "ERROR")
    assert last["exception"].endswith("KeyError: 'last'")


def test_an_applications_own_logging_wins_over_the_variables():
    script = (
        "import logging; from manyrail.utils.logs import *; "
        "logging.basicConfig(format='own %(message)s'); ensure_logging(); logger.warning('line')"
    )
    assert stderr_of(script, MANYRAIL_LOG_FORMAT="json", MANYRAIL_LOG_LEVEL="error") == "own line\n"


def test_a_wrong_variable_is_named():
    script = "from manyrail.utils.logs import *; ensure_logging()"
    assert "MANYRAIL_LOG_LEVEL is 'loud'" in stderr_of(script, MANYRAIL_LOG_LEVEL="loud")
