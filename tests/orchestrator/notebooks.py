"""A stand-in for a notebook's kernel, in this process."""

import linecache
import sys
from itertools import count
from types import ModuleType

_numbers = count()


class Kernel:
    """Runs cells in a new `__main__`, and keeps their text where IPython does."""

    def __init__(self, monkeypatch, *cells):
        self.names = vars(module := ModuleType("__main__"))
        monkeypatch.setitem(sys.modules, "__main__", module)
        for cell in cells:
            self.run(cell)

    def run(self, cell):
        file = f"<cell {next(_numbers)}>"
        linecache.cache[file] = len(cell), None, cell.splitlines(keepends=True), file
        exec(compile(cell, file, "exec"), self.names)

    def __getattr__(self, name):
        return self.names[name]
