"""Builds and loads the part that has to be C++, and gives Python its state."""

import ctypes
import hashlib
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent


class State(ctypes.Structure):
    """The same fields as in state.h, which explains them."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "devices",
            "has_grouped_products",
            "is_capturing",
            "waiting_is_an_error",
            "capacity",
            "used",
            "peak",
        )
    )


def _build():
    """Once for each torch and each version of the sources."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(f"{TORCH} {torch.__version__}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    built = Path(tempfile.gettempdir()) / f"rlhf-simulated-gpu-{digest.hexdigest()[:16]}.so"
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            unfinished = built.with_suffix(".unfinished")
            compiling = ["-std=c++20", "-O0", "-w", "-fPIC", f"-I{TORCH}/include"]
            linking = ["-shared", f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", SOURCES / "library.cpp", "-o", unfinished, *compiling, *linking], check=True)
            unfinished.rename(built)
    return built


library = ctypes.PyDLL(str(_build()))
library.resize_storage.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
state = State.in_dll(library, "state")
