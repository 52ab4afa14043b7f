"""Runs a Python module on the simulated GPU."""

import argparse
import runpy
import sys

from tests.support.simulated_gpu.cards import CARDS
from tests.support.simulated_gpu.install import COMPILERS, install

parser = argparse.ArgumentParser(prog="python -m tests.support.simulated_gpu", description=__doc__)
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--gb", type=float, help="the card's memory, in place of its own")
parser.add_argument("--compiler", choices=COMPILERS, default="aot", help="what torch.compile does")
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

install(options.card, options.gb, options.compiler)
sys.argv = [options.module, *options.arguments]
runpy.run_module(options.module, run_name="__main__", alter_sys=True)
