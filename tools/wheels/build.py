"""`make wheels`: the sdist, and from it a wheel for each platform, which zig compiles."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import abi3info
import ziglang

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
DIST = ROOT / "dist"
ZIG = Path(ziglang.__file__).with_name("zig")
# Each wheel's tag and zig's name for it. No system here is newer than torch's own wheels need.
TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}
# zig spends a register on the frame pointer unless told not to. It also turns -O3 into -O2, which
# is left so, because clang's -O3 slows the float64 kernels.
FLAGS = "-DNDEBUG -Iinclude -fomit-frame-pointer"
# Only the order of instructions changes. clang's default leaves Philox 6% behind gcc's on a Zen 4.
X86_FLAGS = "-Xclang -tune-cpu -Xclang znver3"
DLLTOOL = "dlltool -m i386:x86-64 -d python3.def -l python3.lib"
UNWINDER = ["DeleteException", "GetIP", "GetLanguageSpecificData", "GetRegionStart"]
UNWINDER += ["RaiseException", "Resume", "SetGR", "SetIP"]


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def link_flags(target, folder):
    if "macos" in target:
        return "-undefined dynamic_lookup"
    if "windows" in target:  # The import library of python3.dll, which every release has.
        names = [each.name for each in abi3info.FUNCTIONS]
        names += [f"{each.name} DATA" for each in abi3info.DATAS]
        (folder / "python3.def").write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *names]))
        run(ZIG, *DLLTOOL.split(), cwd=folder)
        return "python3.lib -Wl,--out-implib,unused.lib"  # Or that would land in the wheel.
    (folder / "exports").write_text("{ global: PyInit__C; local: *; };")
    # glibc ends a thread with libgcc's unwinder, and a library that has zig's own then crashes.
    # Linking needs only the names that libgcc has.
    (folder / "gcc.c").write_text("".join(f"void _Unwind_{name}() {{}}" for name in UNWINDER))
    options = f"cc -target {target} -shared -Wl,-soname,libgcc_s.so.1 gcc.c -o gcc.so"
    run(ZIG, *options.split(), cwd=folder)
    return "gcc.so -Wl,--version-script=exports"


def wheel(tag, sdist, work):
    """The folder's name stays the same, so that zig's cache knows the files that did."""
    target = TARGETS[tag]
    shutil.rmtree(work / tag, ignore_errors=True)
    with tarfile.open(sdist) as archive:
        archive.extractall(work / tag, filter="data")
    (folder,) = (work / tag).iterdir()
    shutil.copytree(sysconfig.get_path("include"), folder / "include")
    shutil.copy(HERE / "pyconfig.h", folder / "include")
    compiler = f"{ZIG} c++ -target {target}"
    linker = f"{compiler} -shared -O3 -s {link_flags(target, folder)}"
    environment = os.environ | {
        "_PYTHON_HOST_PLATFORM": tag.replace("manylinux_2_28", "linux"),
        **dict.fromkeys(["CC", "CXX"], compiler),
        **dict.fromkeys(["LDSHARED", "LDCXXSHARED"], linker),
        **dict.fromkeys(["CFLAGS", "CXXFLAGS"], f"{FLAGS} {X86_FLAGS * ('x86_64' in target)}"),
        **dict.fromkeys(["CPPFLAGS", "LDFLAGS"], ""),
    }
    build("--wheel", f"-C--build-option=--plat-name={tag}", folder, env=environment)


def build(*arguments, **options):
    run(sys.executable, "-m", "build", "-q", "--no-isolation", "-o", DIST, *arguments, **options)


def main(work, *tags):
    work = Path(work).resolve()
    os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.environ["ZIG_LOCAL_CACHE_DIR"] = str(work / "zig")
    shutil.rmtree(DIST, ignore_errors=True)
    build("--sdist", ROOT)
    (sdist,) = DIST.iterdir()
    for tag in tags or TARGETS:
        wheel(tag, sdist, work)


if __name__ == "__main__":
    main(*sys.argv[1:])
