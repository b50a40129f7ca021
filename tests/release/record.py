"""Records the imported fastnoise in a new folder here, which test_release.py then holds to.

Run it at each release, from tests/, on the oldest supported torch (whose files newer ones open),
with the release's build first on the path. The second command adds the programs that need a GPU.

    PYTHONPATH=path/to/the/release python -m release.record
    PYTHONPATH=path/to/the/release python ../tools/simulate_gpu.py -m release.record
"""

import functools
import io
import json
import pickle
import pkgutil
import zipfile
from pathlib import Path

import torch

import fastnoise

from . import installed_layers, interface, more_draws, samples_and_sums, variates  # noqa: F401
from .on_gpu import GPU_PROGRAMS, gpu_results
from .programs import PROGRAMS, results
from .saved import SAVED, picklable_by_name, reopen

# These pass a CPU torch.Generator under install. By default it now gives torch's values, which
# depend on the processor. So only release 1's records hold them.
NEED_THE_MIGRATION = {"each_fallback_takes_one_key", "installed"}


def dump(name, value):
    file = io.BytesIO()
    match Path(name).suffix:
        case ".json":
            return json.dumps(value).encode()
        case ".pickle":
            return pickle.dumps(value)
        case ".pt":
            torch.save(value, file)
        case ".pt2":
            for node in value.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds the paths of source files.
            torch.export.save(value, file)
        case ".jit":
            traced = io.BytesIO()
            torch.jit.save(value, traced)
            with zipfile.ZipFile(traced) as whole, zipfile.ZipFile(file, "w") as part:
                for member in whole.namelist():
                    if not member.endswith(".debug_pkl"):  # Likewise.
                        part.writestr(member, whole.read(member))
    return file.getvalue()


def as_json(sections):
    """One line for each entry."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())

    parts = (f' "{name}": {{\n{lines(entries)}\n }}' for name, entries in sections.items())
    return "{\n" + ",\n".join(parts) + "\n}\n"


def record_cpu(folder):
    names = list(interface.public_names())
    files = {name: dump(name, make()) for name, (make, _) in SAVED.items()}
    by_name = {n: pkgutil.resolve_name(n) for n in names if picklable_by_name(n)}
    files |= {f"names/{name}": pickle.dumps(value) for name, value in by_name.items()}
    record = {
        "versions": {"fastnoise": fastnoise.__version__, "torch": torch.__version__},
        "names": {name: interface.description(pkgutil.resolve_name(name)) for name in names},
        "commands": interface.commands(),
        "operators": {schema.split("(")[0]: schema for schema in interface.operators()},
        "programs": {
            name: results(run) for name, run in PROGRAMS.items() if name not in NEED_THE_MIGRATION
        },
        # What each does when it is loaded, which for a sampler is not quite what the original does.
        "saved": {name: results(functools.partial(reopen, name, files[name])) for name in SAVED},
    }
    folder.mkdir()  # A record is never made again.
    (folder / "record.json").write_text(as_json(record), "utf-8")
    with zipfile.ZipFile(folder / "saved.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def record_gpu(folder):
    record = {
        "versions": {"fastnoise": fastnoise.__version__, "torch": torch.__version__},
        "programs": {name: gpu_results(name) for name in GPU_PROGRAMS},
    }
    with (folder / "gpu.json").open("x", encoding="utf-8") as file:
        file.write(as_json(record))


def main():
    folder = Path(__file__).parent / fastnoise.__version__
    (record_gpu if torch.cuda.is_available() else record_cpu)(folder)
    print(f"Recorded {fastnoise.__file__} in {folder}")


if __name__ == "__main__":
    main()
