"""`safeloader rule`."""

from __future__ import annotations

import argparse
from typing import Any

from safeloader.linting import manual
from safeloader.linting.catalogue import RULES
from safeloader.linting.strictness import check_rule_name


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("rule", help="list the rules, or explain one")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("name", metavar="NAME", nargs="?")
    choice.add_argument("--markdown", action="store_true", help="print every rule's page as Markdown")
    return parser


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is None:
        print(manual.markdown() if arguments.markdown else manual.listing())
    else:
        check_rule_name(arguments.name)
        print(manual.page(RULES[arguments.name]))
    return 0
