"""Unpacks a kit and runs steps in order, continuing after one that fails. `run.log` gets their whole output.

  build        compile llama.cpp, and write llama-build.tar.xz.* for `pack --build`
  model        write the timing model and print its path; the steps that need it do this themselves
  kernels      compare the PyTorch runner's kernels with their references
  conformance  the recorded lfm2-d1 cases, and pinning, on both runners
  latency      one question of 39, 101 and 467 tokens
  throughput   1, 8 and 64 clients, and the five workloads, beside llama-server
  memory       GPU and resident memory, start times, and two models on one GPU
  kill         kill a worker under load
  'worker:ARGUMENTS', 'gateway:ARGUMENTS'
               run that interpreter, as in 'worker:-m benchmarks.kernels' or 'gateway:-m pytest tests/test_api.py'

Adjacent steps among latency, throughput, memory and kill share their servers.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TextIO

from benchmarks.offline import layout
from benchmarks.offline.installation import Installation, query_gpus

NAMED_STEPS = ("build", "model", "kernels", "conformance", *layout.MEASUREMENT_STEPS)
CUSTOM_STEP_PREFIXES = ("worker:", "gateway:")
# The compiler's output is long, so only its end is printed.
BUILD_TAIL_LINES = 25

Command = list[str | Path]


def plan_commands(options: argparse.Namespace, installation: Installation) -> list[tuple[str, Command]]:
    """Return each command, with the name under which it is reported."""
    commands = []
    for is_measurement, group in groupby(options.steps, layout.MEASUREMENT_STEPS.__contains__):
        steps = list(group)
        if is_measurement:
            arguments = [*steps, "--output-directory", options.output_directory, *shlex.split(options.measure)]
            command = [installation.gateway_python, "-m", "benchmarks.offline.measurements", *arguments]
            commands.append((" ".join(steps), command))
        else:
            commands += (entry for step in steps for entry in plan_step(step, installation, options.output_directory))
    return commands


def plan_step(step: str, installation: Installation, output_directory: Path) -> list[tuple[str, Command]]:
    gateway, worker = installation.gateway_python, installation.worker_python
    match step.partition(":"):
        case "build", _, _:
            directories = [installation.directory, output_directory]
            return [(step, [sys.executable, "-u", "-m", "benchmarks.offline.llama_build", *directories])]
        case "model", _, _:
            return [(step, [gateway, "-m", "benchmarks.offline.model_weights"])]
        case "kernels", _, _:
            return [(step, [worker, "-m", "benchmarks.kernels"])]
        case "conformance", _, _:
            pytest_options = ["-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider", "-k", "both_runtimes"]
            return [
                (step, [gateway, "-m", "pytest", *pytest_options, "tests/test_conformance.py"]),
                ("pinning", [gateway, "-m", "benchmarks.pinning", "--runtime", "llama.cpp", "torch"]),
            ]
        case interpreter, _, arguments:
            return [(step, [worker if interpreter == "worker" else gateway, *shlex.split(arguments)])]


def run_command(command: Command, log: TextIO, timeout_s: float, *, prints_tail_only: bool) -> str:
    """Run `command`, and return "ok" or why it failed."""
    if timeout_s <= 0:
        return "FAILED: not started, since --total-timeout has passed"
    tail = deque(maxlen=BUILD_TAIL_LINES)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, cwd=layout.REPOSITORY, errors="replace", start_new_session=True, **streams)

    def copy_output() -> None:
        for line in process.stdout:
            log.write(line)
            (tail.append if prints_tail_only else sys.stdout.write)(line)

    reader = threading.Thread(target=copy_output, daemon=True)
    reader.start()
    try:
        outcome = f"FAILED: exit status {process.returncode}" if process.wait(timeout_s) else "ok"
    except subprocess.TimeoutExpired:
        outcome = f"FAILED: timed out after {timeout_s:.0f} s"
    finally:
        # A server that the step left running would hold GPU memory during the next step.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    reader.join(timeout=2)
    sys.stdout.writelines(tail)
    return outcome


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kit_directory", type=_resolve_path)
    parser.add_argument("output_directory", type=_resolve_path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="with none, the kit is only unpacked")
    parser.add_argument(
        "--work-directory",
        type=_resolve_path,
        default=Path(tempfile.gettempdir(), "decisiond-kit"),
        help="where the kit is unpacked; its bin/ has gateway-python and worker-python (default: %(default)s)",
    )
    parser.add_argument("--step-timeout", type=float, default=470, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--total-timeout", type=float, default=580, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument(
        "--measure",
        default="",
        metavar="OPTIONS",
        help="as in --measure='--duration 5'; `latency --measure=-h` lists them",
    )
    options = parser.parse_intermixed_args()
    for step in options.steps:
        if step not in NAMED_STEPS and not step.startswith(CUSTOM_STEP_PREFIXES):
            parser.error(f"unknown step {step!r}")
    if not any(options.kit_directory.glob(f"{layout.PYTHON}.tar.xz.*")):
        parser.error(f"{options.kit_directory} is not a directory that `pack` wrote")
    return options


def _resolve_path(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    options = parse_arguments()
    start_time = time.monotonic()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    installation = Installation(options.work_directory)
    installation.install_kit(options.kit_directory)
    results = [f"setup: ok ({time.monotonic() - start_time:.0f} s)"]
    with (options.output_directory / "run.log").open("a", buffering=1) as log:

        def report_line(line: str) -> None:
            for stream in (log, sys.stdout):
                print(line, file=stream)

        gpus = "; ".join(query_gpus("name,driver_version")) or "no GPU"
        report_line(f"{gpus}; {len(os.sched_getaffinity(0))} cores; workers on Python {sys.version.split()[0]}")
        for name, command in plan_commands(options, installation):
            report_line(f"== {name}")
            step_start_time = time.monotonic()
            timeout_s = min(options.step_timeout, start_time + options.total_timeout - step_start_time)
            outcome = run_command(command, log, timeout_s, prints_tail_only=name == "build")
            results.append(f"{name}: {outcome} ({time.monotonic() - step_start_time:.0f} s)")
        report_line("\n".join(["== summary", *results]))
    raise SystemExit(any(": FAILED: " in result for result in results))


if __name__ == "__main__":
    main()
