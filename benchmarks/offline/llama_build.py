"""The `build` step: compiles llama.cpp for this host's GPU, and archives the binaries for `pack --build`."""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.offline import layout
from benchmarks.offline.archives import write_archive
from benchmarks.offline.installation import Installation, find_cuda_wheel_directories, query_gpus

COMMON_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    # The linker need not find the driver's and cuBLAS's own dependencies. `check_binaries` resolves every symbol.
    "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",
    # The binaries may run on a host with another CPU.
    "GGML_NATIVE": "OFF",
    **dict.fromkeys(("GGML_SSE42", "GGML_AVX", "GGML_AVX2", "GGML_BMI2", "GGML_FMA", "GGML_F16C"), "ON"),
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_ALL_WARNINGS"), "OFF"),
    **dict.fromkeys(("LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "GGML_CCACHE"), "OFF"),
}
CUDA_OPTIONS = {
    **dict.fromkeys(("GGML_CUDA", "GGML_CUDA_FA", "GGML_CUDA_GRAPHS"), "ON"),
    "GGML_CUDA_NCCL": "OFF",
    "GGML_CUDA_FA_QUANTS": "f16-f16",
    # xz compresses the kernels together much better than nvcc does one at a time.
    "GGML_CUDA_COMPRESSION_MODE": "none",
}


def find_nvcc() -> str:
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        raise SystemExit("nvcc is neither on PATH nor in /usr/local/cuda/bin")
    return nvcc


def find_driver_library() -> str:
    ctypes.CDLL("libcuda.so.1")
    return re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]


def select_cuda_options(source_directory: Path, compute_capability: str, driver_library: str) -> dict[str, str]:
    """A toolkit that was installed for nvcc alone lacks cuBLAS, NVML's header and the driver's link library."""
    include_directory = source_directory / layout.CUDA_HEADERS
    options = CUDA_OPTIONS | {
        "CMAKE_CUDA_COMPILER": find_nvcc(),
        "CMAKE_CUDA_ARCHITECTURES": f"{compute_capability.replace('.', '')}-real",
        "CMAKE_CUDA_FLAGS": f"-I{include_directory}",
        "CUDA_cuda_driver_LIBRARY": driver_library,
    }
    for wheel_directory in find_cuda_wheel_directories()[:1]:
        for header in wheel_directory.glob("include/cublas*.h"):
            shutil.copy2(header, include_directory)
        for name in ("cublas", "cublasLt"):
            options[f"CUDA_{name}_LIBRARY"] = str(next(wheel_directory.glob(f"lib/lib{name}.so.*")))
    return options


def configure_build(source_directory: Path, build_directory: Path, cuda_options: dict[str, str]) -> None:
    definitions = [f"-D{name}={value}" for name, value in (COMMON_OPTIONS | cuda_options).items()]
    subprocess.run(["cmake", "-G", "Ninja", "-S", source_directory, "-B", build_directory, *definitions], check=True)


def compile_server(build_directory: Path) -> None:
    # With `-k 0`, one run reports every file that does not compile.
    command = ["ninja", "-C", build_directory, "-j", str(len(os.sched_getaffinity(0))), "-k", "0", "llama-server"]
    if subprocess.run(command, env=os.environ | {"NINJA_STATUS": "[%f/%t, %e s] "}).returncode:
        raise SystemExit("llama.cpp did not compile")


def export_binaries(binary_directory: Path, installation: Installation, output_directory: Path) -> None:
    staging_directory = installation.directory / "llama-staging"
    shutil.rmtree(staging_directory, ignore_errors=True)
    shutil.copytree(binary_directory, staging_directory, symlinks=True)
    binaries = [path for path in staging_directory.iterdir() if not path.is_symlink()]
    subprocess.run(["strip", "--strip-unneeded", *binaries], check=True)
    size = write_archive(staging_directory, output_directory, layout.LLAMA_BUILD)
    print(f"wrote {layout.LLAMA_BUILD}.tar.xz.*: {size / 2**20:.1f} MiB", flush=True)
    installation.install_archive(output_directory, layout.LLAMA_BUILD)


def check_binaries(installation: Installation) -> None:
    program = "import os, llama_cpp.mtmd_cpp; os.execl(os.environ['LLAMA_SERVER'], 'llama-server', '--list-devices')"
    subprocess.run([installation.worker_python, "-c", program], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    installation = Installation(options.work_directory)
    source_directory, build_directory = (options.work_directory / name for name in (layout.LLAMA_SOURCE, "objects"))
    if not source_directory.is_dir():
        raise SystemExit("This kit was packed with `--build`, so it has no source to compile.")
    # A virtual environment that is not activated still has its cmake and ninja beside its interpreter.
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    capabilities = query_gpus("compute_cap")
    cuda_options = select_cuda_options(source_directory, capabilities[0], find_driver_library()) if capabilities else {}
    configure_build(source_directory, build_directory, cuda_options)
    compile_server(build_directory)
    export_binaries(build_directory / "bin", installation, options.output_directory)
    check_binaries(installation)


if __name__ == "__main__":
    main()
