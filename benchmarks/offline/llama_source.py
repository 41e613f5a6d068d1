"""Copies the part of llama.cpp's source that a CUDA build for the kit's models needs.

Most of such a build's time and size goes to template instances for other weight types and attention head sizes. Each
of those is replaced by a function that aborts. The kernels that remain, and the choice among them, are unchanged.
"""

import re
import shutil
import tempfile
from pathlib import Path

from benchmarks.offline import layout
from benchmarks.offline.python_bundle import install_wheels

SOURCE_ENTRIES = (
    *("CMakeLists.txt", "LICENSE", "licenses", "cmake", "scripts", "include"),
    *("ggml", "src", "common", "vendor", "tools", "ui/apps/chat"),
)
NVML_REQUIREMENT = "nvidia-nvml-dev==13.0.87"
KEPT_BACKENDS = ("ggml-cpu", "ggml-cuda")
KEPT_QUANTIZED_TYPE = "GGML_TYPE_Q8_0"
KEPT_HEAD_SIZE = "64"

INSTANCE_PATTERN = re.compile(r"^DECL_(MMQ_CASE|MMQ_CASE_W4A4|FATTN_MMA_F16_CASE|FATTN_TILE_CASE)\((.*)\);\n", re.M)
# The matrix-vector kernels of all types are in one file, the slowest to compile. Its default case aborts.
UNUSED_MATVEC_CASE_PATTERN = re.compile(
    rf" +case (?!{KEPT_QUANTIZED_TYPE})(\w+):\s+mul_mat_vec_q_switch_ncols_dst<\1>[^;]+;\s+break;\n"
)
MATMUL_PARAMETERS = "(ggml_backend_cuda_context &, const mmq_args &, cudaStream_t)"
ATTENTION_PARAMETERS = "(ggml_backend_cuda_context &, ggml_tensor *)"
STUB_BY_MACRO = {
    "MMQ_CASE": "mul_mat_q_case<{}, GGML_PREC_Q8>" + MATMUL_PARAMETERS,
    "MMQ_CASE_W4A4": "mul_mat_q_case<{}, GGML_PREC_Q4>" + MATMUL_PARAMETERS,
    "FATTN_MMA_F16_CASE": "ggml_cuda_flash_attn_ext_mma_f16_case<{}>" + ATTENTION_PARAMETERS,
    "FATTN_TILE_CASE": "ggml_cuda_flash_attn_ext_tile_case<{}>" + ATTENTION_PARAMETERS,
}
STUB_BODY = f'{{ GGML_ABORT("this build has only {KEPT_QUANTIZED_TYPE} and head size {KEPT_HEAD_SIZE}"); }}'
STUB_TEMPLATES = f"""#include "ggml.h"
struct ggml_backend_cuda_context;
struct mmq_args;
template <ggml_type, ggml_prec> void mul_mat_q_case{MATMUL_PARAMETERS} {STUB_BODY}
template <int, int, int, int> void ggml_cuda_flash_attn_ext_mma_f16_case{ATTENTION_PARAMETERS} {STUB_BODY}
template <int, int> void ggml_cuda_flash_attn_ext_tile_case{ATTENTION_PARAMETERS} {STUB_BODY}
"""


def copy_llama_source(source_directory: Path, target_directory: Path) -> None:
    for entry in SOURCE_ENTRIES:
        if (source_directory / entry).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", "*.png", "*.jpg", "*.jpeg", "*.mp3", "*.mp4")
            shutil.copytree(source_directory / entry, target_directory / entry, ignore=ignore)
        else:
            shutil.copy(source_directory / entry, target_directory / entry)
    for backend in (target_directory / "ggml" / "src").glob("ggml-*/"):
        if backend.name not in KEPT_BACKENDS:
            shutil.rmtree(backend)
    _replace_unused_instances(target_directory / "ggml" / "src" / "ggml-cuda")
    _copy_nvml_header(target_directory / layout.CUDA_HEADERS)


def _copy_nvml_header(target_directory: Path) -> None:
    target_directory.mkdir()
    with tempfile.TemporaryDirectory() as wheel_directory:
        install_wheels(wheel_directory, NVML_REQUIREMENT)
        shutil.copy(next(Path(wheel_directory).rglob("nvml.h")), target_directory)


def _replace_unused_instances(cuda_directory: Path) -> None:
    stubs = []

    def replace_instance(match: re.Match[str]) -> str:
        macro, arguments = match.groups()
        if arguments.split(",")[0] in (KEPT_QUANTIZED_TYPE, KEPT_HEAD_SIZE):
            return match[0]
        stubs.append(f"template void {STUB_BY_MACRO[macro].format(arguments)};\n")
        return ""

    for path in sorted(cuda_directory.glob("template-instances/*.cu")):
        remaining_source = INSTANCE_PATTERN.sub(replace_instance, path.read_text())
        if "DECL_" in remaining_source:
            path.write_text(remaining_source)
        else:
            path.unlink()
    (cuda_directory / "omitted-instances.cu").write_text(STUB_TEMPLATES + "".join(stubs))
    matvec_file = cuda_directory / "mmvq.cu"
    matvec_file.write_text(UNUSED_MATVEC_CASE_PATTERN.sub("", matvec_file.read_text()))
