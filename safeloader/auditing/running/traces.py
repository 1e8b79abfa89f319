"""Make a failure's stacks readable, and find the stage that they point at."""

from __future__ import annotations

import os
import re
from pathlib import Path

from safeloader.plan.callables import code_objects, reachable_functions
from safeloader.plan.flow import Flow, Step

# A frame as a traceback writes it, with its source lines, or as faulthandler does.
_FRAME = re.compile(r'^  File "(?P<path>.*)", line (?P<line>\d+),? in .*\n?(?:    .*\n?)*', re.MULTILINE)
_INTERNAL = (f"{Path(__file__).parents[2]}{os.sep}", f"{os.sep}_hook_iterator.py")
_EMPTIED = re.compile(r"^Traceback \(most recent call last\):\n(?!  File )", re.MULTILINE)
_CALLERS_FRAMES = re.compile(r"^  File .* in _rank_main\n?(?:  File .*\n?)*", re.MULTILINE)
_WATCHDOG = re.compile(r"^Thread .*\n(?:  File .*\n)*?  File .* in watch\n(?:  File .*\n?)*\n?", re.MULTILINE)
_LOADERS_ADVICE = re.compile(r" [A-Z][^.\n]*\bmax_restarts=[^.\n]*\.")  # The audit has no such argument.


def without_internals(text: str) -> str:
    """Leaves out our own frames, and those that a forked process has from the caller."""
    if "most recent call first" in text:
        text = _WATCHDOG.sub("", _CALLERS_FRAMES.sub("", text))
    text = _FRAME.sub(lambda frame: "" if any(map(frame["path"].count, _INTERNAL)) else frame[0], text)
    return _LOADERS_ADVICE.sub("", _EMPTIED.sub("", text)).strip()


def step_named_in(text: str, flow: Flow) -> Step | None:
    """The earliest step whose own code is on a stack in `text`. The later ones are only waiting for it."""
    frames = {(frame["path"], int(frame["line"])) for frame in _FRAME.finditer(text)}
    for step in flow.steps:
        codes = (
            code for function in reachable_functions(step.pipe) for code in code_objects(function.__code__)
        )
        if any((code.co_filename, line) in frames for code in codes for *_, line in code.co_lines()):
            return step
    return None
