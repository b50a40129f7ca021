"""Python imports this as it starts, under tools/simulate_gpu.py and in every child process.

It sets up each part of the simulation once the library that the part concerns has been imported.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
# After the import of each of these, `attach` is called in that module of simulated_gpu.
_ATTACHED = {"torch": "to_torch", "triton": "to_triton", "fastnoise._backends": "to_fastnoise"}


class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ATTACHED or not (spec := super().find_spec(name, path, target)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            importlib.import_module(f"simulated_gpu.{_ATTACHED[name]}").attach(module)

        spec.loader.exec_module = exec_module
        return spec

    @staticmethod
    def find_distributions(*args: Any, **kwargs: Any) -> list[Any]:
        return []  # PathFinder itself lists them.


# sys.path is left as it would be without the simulation, so the package is imported by its path.
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
_spec = importlib.util.spec_from_file_location(
    "simulated_gpu", os.path.join(os.path.dirname(_FOLDER), "__init__.py")
)
sys.modules["simulated_gpu"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["simulated_gpu"])
sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder)

# Python imports only the first sitecustomize on its path, so the next one is imported here.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
