"""Checks the tags, symbols, libraries and files of everything in dist/."""

import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import abi3info
import pefile
from elftools.elf.elffile import ELFFile
from macholib import MachO, mach_o

from .build import DIST, ROOT, TARGETS, run

STABLE = {
    symbol.name
    for symbol, entry in (abi3info.FUNCTIONS | abi3info.DATAS).items()
    if entry.added.minor <= 10
}


def output(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True)


def linux(tag, wheel, path):
    """auditwheel names the oldest system that the wheel suits."""
    shown = " ".join(output(sys.executable, "-m", "auditwheel", "show", wheel).split())
    oldest = shown.split('following platform tag: "')[1].split('"')[0].split("_", 3)
    assert oldest[:2] + oldest[3:] == ["manylinux", "2", tag.split("_", 3)[3]], shown
    assert int(oldest[2]) <= int(tag.split("_")[2]), shown
    with path.open("rb") as file:
        image = ELFFile(file)
        symbols = list(image.get_section_by_name(".dynsym").iter_symbols())
        tags = list(image.get_section_by_name(".dynamic").iter_tags())
    assert not {"DT_RPATH", "DT_RUNPATH"} & {each["d_tag"] for each in tags}
    assert "libgcc_s.so.1" in {getattr(each, "needed", None) for each in tags}
    assert [each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"] == ["PyInit__C"]
    assert "_Unwind_RaiseException" in {each.name for each in symbols}  # So it is libgcc's.


def windows(tag, wheel, path):
    image = pefile.PE(data=path.read_bytes())
    assert image.FILE_HEADER.Machine == pefile.MACHINE_TYPE["IMAGE_FILE_MACHINE_AMD64"]
    assert [each.name for each in image.DIRECTORY_ENTRY_EXPORT.symbols] == [b"PyInit__C"]
    imports = {each.dll.decode().lower(): each.imports for each in image.DIRECTORY_ENTRY_IMPORT}
    assert {each.name.decode() for each in imports.pop("python3.dll")} <= STABLE
    assert all(name.startswith(("api-ms-win-", "kernel32.")) for name in imports), list(imports)


def macos(tag, wheel, path):
    (image,) = MachO.MachO(path).headers
    assert mach_o.CPU_TYPE_NAMES[image.header.cputype] == "ARM64"
    assert [name for *_, name in image.walkRelocatables()] == ["/usr/lib/libSystem.B.dylib"]
    commands = {load.cmd: command for load, command, _ in image.commands}
    assert commands[mach_o.LC_BUILD_VERSION].minos == int(tag.split("_")[1]) << 16
    assert mach_o.LC_CODE_SIGNATURE in commands  # Apple's processors run nothing unsigned.


def main():
    (sdist,) = DIST.glob("*.tar.gz")
    sources = output("git", "ls-files", "fastnoise", "csrc").split()
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert not {*sources, *output("git", "ls-files", "spec").split()} - packed
    cpu_only = tuple(f"csrc/{name}/" for name in ("cpu", "plan", "python", "replay"))
    needed = {
        name.replace("csrc/", "fastnoise/_csrc/")
        for name in sources
        if not name.startswith(cpu_only) and not name.endswith(".cpp")
    }
    for tag in TARGETS:
        (wheel,) = DIST.glob(f"fastnoise-*-cp310-abi3-{tag}.whl")
        extension = "fastnoise/_C.pyd" if tag.startswith("win") else "fastnoise/_C.abi3.so"
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
            files = {name for name in archive.namelist() if ".dist-info/" not in name}
            assert files == needed | {extension}, files ^ (needed | {extension})
            (about,) = (name for name in archive.namelist() if name.endswith("/WHEEL"))
            assert f"Tag: cp310-abi3-{tag}\n" in archive.read(about).decode()
            check = {"man": linux, "win": windows, "mac": macos}[tag[:3]]
            check(tag, wheel, Path(archive.extract(extension, folder)))
    run(sys.executable, "-m", "abi3audit", "--strict", "--summary", *DIST.glob("*.whl"))
    run(sys.executable, "-m", "twine", "check", "--strict", *DIST.iterdir())


if __name__ == "__main__":
    main()
