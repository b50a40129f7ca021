"""Builds fastnoise._C. It needs a C++17 compiler, and neither torch nor nvcc."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Equal bits depend on the floating-point flags. They come last, so they override CFLAGS.
GNU = [
    "-std=c++17",
    "-O3",  # Vectorises the plain loops.
    "-g0",
    "-fvisibility=hidden",
    "-fno-fast-math",  # No reordering, no approximations.
    "-ffp-contract=off",  # A multiply and an add are fused only where the source says so.
    "-fno-trapping-math",  # Lets comparisons become vector selects. Changes no value.
    "-fno-math-errno",  # Likewise for fma and sqrt.
    "-fno-wrapv",  # Python's own -fwrapv hinders the vectoriser.
    "-fno-lto",  # conda's Python asks for it, but the wider files below must stay apart.
]
MSVC = ["/std:c++17", "/O2", "/EHsc", "/fp:precise"]  # From 2022 on, precise never contracts.

# Only these files may use wider instructions: they run after a check of the CPU.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512"]
X86_GNU = {"avx2": AVX2, "avx512": AVX512}
X86_MSVC = {"avx2": ["/arch:AVX2"], "avx512": ["/arch:AVX512"]}

# What is built for. tools/wheels/build.py sets it to another machine's.
PLATFORM = sysconfig.get_platform()
# Free-threaded Python has no limited API, so a build there serves only its own version.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")


def flags(source: str, msvc: bool) -> list[str]:
    wide = (X86_MSVC if msvc else X86_GNU).get(Path(source).stem, [])
    if sys.platform == "darwin":  # One command may build for both architectures.
        wide = [word for flag in wide for word in ("-Xarch_x86_64", flag)]
    elif not PLATFORM.endswith(("x86_64", "amd64")):
        wide = []
    return (MSVC if msvc else GNU) + wide


class BuildExt(build_ext):
    """Compiles each file with its own flags."""

    def build_extension(self, ext: Extension) -> None:
        msvc = self.compiler.compiler_type == "msvc"
        compile_all = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                return compile_all([source], **options | {"extra_postargs": flags(source, msvc)})[0]

            with ThreadPoolExecutor(1 if msvc else 4) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extension(ext)

    def get_ext_filename(self, fullname: str) -> str:
        name = super().get_ext_filename(fullname)  # As this machine would have it.
        return name.replace(".abi3.so", ".pyd") if PLATFORM.startswith("win") else name


if __name__ == "__main__":
    setup(
        packages=[*find_packages(include=["fastnoise*"]), "fastnoise._csrc"],
        ext_modules=[
            Extension(
                "fastnoise._C",
                sources=sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp")),
                depends=sorted(path.as_posix() for path in Path("csrc").rglob("*.h")),
                libraries=["dl", "pthread"] if PLATFORM.startswith("linux") else [],
                define_macros=[("Py_LIMITED_API", "0x030A0000")] if LIMITED else [],
                py_limited_api=LIMITED,
                language="c++",
            )
        ],
        cmdclass={"build_ext": BuildExt},
        options={"bdist_wheel": {"py_limited_api": "cp310" if LIMITED else False}},
    )
