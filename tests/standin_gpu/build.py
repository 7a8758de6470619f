"""Builds the stand-in's library for the torch of this Python environment."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("platlib"))
#: Torch and Triton open the driver by this name.
LIBRARY = Path(sys.prefix, "standin", "libcuda.so.1")
_SOURCES = [HERE / "device.c", HERE / "nccl.c"]
# Triton has the headers of crt/, which CUDA's own wheel lacks.
_HEADERS = [SITE / "nvidia/cu13/include", SITE / "nvidia/nccl/include", SITE / "triton/backends/nvidia/include"]
_LAUNCHES = re.compile(r"Launch.*Kernel|^cublas.*([Gg]em[mv]|[Dd]ot|Matmul$)")


def build():
    if not (SITE / "torch/lib/libtorch_cuda.so").exists():
        sys.exit(f"{sys.executable} has no CUDA build of torch. `make test-standin` makes an environment that has.")
    inputs = [*_SOURCES, Path(__file__), SITE / "torch/version.py"]
    if LIBRARY.exists() and all(path.stat().st_mtime < LIBRARY.stat().st_mtime for path in inputs):
        return
    LIBRARY.parent.mkdir(exist_ok=True)
    defaults = LIBRARY.with_name("defaults.c")
    defaults.write_text("int standin_launch(void);\n" + "".join(map(_default, sorted(_function_names()))))
    flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-soname,{LIBRARY.name}", *(f"-I{path}" for path in _HEADERS)]
    subprocess.run(["cc", *flags, "-o", LIBRARY, *_SOURCES, defaults, "-ldl"], check=True)


def _function_names():
    """Those that torch imports, and all of the driver's, which it and Triton look up as they run."""
    command = ["nm", "--dynamic", "--undefined-only", *(SITE / "torch/lib").glob("*.so")]
    symbols = subprocess.check_output(command, text=True)
    imported = re.findall(r" ((?:__cuda|cuda|cu[A-Z]|cublas|cusolver|nccl)\w*)", symbols)
    return {*imported, *re.findall(r"\bcu[A-Z]\w+", (_HEADERS[0] / "cuda.h").read_text())}


def _default(name):
    """A definition that succeeds, and gives way to one in the sources."""
    result = "standin_launch()" if _LAUNCHES.search(name) else "0"
    return f"__attribute__((weak)) int {name}(void) {{ return {result}; }}\n"
