"""Run by an engine's Python: reads [snippet, arguments] pairs, and writes what the engine's parser says of each."""

import contextlib
import importlib.abc
import importlib.machinery
import io
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for torchvision, which SGLang imports but its parser does not use."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def complaint(snippet, arguments):
    sys.argv[1:], said = arguments, io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            exec(snippet, {})
    except SystemExit:
        return said.getvalue().strip().splitlines()[-1]
    return ""


if __name__ == "__main__":
    engine, path = sys.argv[1], Path(sys.argv[2])
    if engine == "vllm":
        import vllm.platforms.cpu

        vllm.platforms.current_platform = vllm.platforms.cpu.CpuPlatform()
    else:
        import transformers.utils

        transformers.utils.is_torchvision_available()  # it remembers the answer, and so keeps off the stand-in
        sys.modules["sglang.srt.configs.utils"] = MagicMock()  # in 0.5.11 it registers image processors
        sys.meta_path.append(Absent())
    path.write_text(json.dumps([complaint(*case) for case in json.loads(path.read_text())]))
