"""Waits 5 s before each file of the save at step $SLOW_STEP, as a large model would."""

import os
import re
import sys
import time

import torch

SLOW = re.compile(rf"[-=]{os.environ['SLOW_STEP']}(/|\.ckpt)")


def pause(path):
    if isinstance(path, str | os.PathLike) and SLOW.search(os.fspath(path)):
        print("slow save")
        time.sleep(5)


def audit(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        pause(arguments[0])
    elif event == "os.rename":
        pause(arguments[1])


def slow_save(value, path, *more, save=torch.save, **options):
    pause(path)  # it opens its file in C++, with no audit event
    return save(value, path, *more, **options)


sys.addaudithook(audit)
torch.save = slow_save
