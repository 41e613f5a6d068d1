"""The steps that need a running server. Servers run one at a time, so each has the whole GPU and starts only once."""

import argparse
import json
import random
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from benchmarks.latency import TOKEN_COUNTS, calibrate_word_counts, measure_latency
from benchmarks.offline import layout
from benchmarks.offline.memory import describe_memory, measure_concurrent_models
from benchmarks.offline.model_weights import prepare_model
from benchmarks.offline.recovery import check_recovery
from benchmarks.ratios import format_ratios
from benchmarks.servers import LLAMA_SERVER_PRESETS, Server, start_gateway, start_llama_server
from benchmarks.throughput import CLIENT_COUNTS, measure_throughput, measure_workload_rate
from tests.harness import RUNTIMES
from tests.models.converted import WEIGHT_TYPES, get_model_path
from tests.workloads import WORKLOADS

GATEWAY_RUNTIMES = ("auto", *RUNTIMES)
DEFAULT_SERVERS = ("torch", "F16:unified", "llama.cpp", "F16:per-slot", "Q8_0:unified", "F16:prompt-cache")
MAX_PRINTED_ERROR_CHARS = 700
MAX_LOG_LINES = 500


def is_gateway(label: str) -> bool:
    return label.partition(":")[0] in GATEWAY_RUNTIMES


class MeasurementRun:
    def __init__(self, options: argparse.Namespace, cache_directory: str) -> None:
        self.options = options
        self.failures: list[str] = []
        # Compiled code goes to a new directory, so that the first start is cold whatever ran before.
        self._environment = {"XDG_CACHE_HOME": cache_directory}
        self._word_counts: list[int] = []
        # By table, column and server. A larger value is better.
        self._rates: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))

    def measure_server(self, label: str) -> None:
        steps = [step for step in self.options.steps if step != "kill" or is_gateway(label)]
        if not steps:
            return
        step_functions = {
            "latency": self._report_latency,
            "throughput": self._report_throughput,
            "memory": lambda _, server: print(f"  memory: {describe_memory(server)}"),
            "kill": lambda _, server: print(f"  kill: {check_recovery(server, self.options.seed)}"),
        }
        print(f"{'decisiond' if is_gateway(label) else 'llama-server'} {label}")
        with self._record_failure(f"{label} start"):
            with self._start_server(label, ["m"]) as server:
                print(f"  first start: {server.start_duration_s:.1f} s  {server.describe_runtime()}")
                for step in steps:
                    with self._record_failure(f"{label} {step}"):
                        step_functions[step](label, server)
            if "memory" in steps and is_gateway(label):
                self._report_further_starts(label)

    def print_ratios(self) -> None:
        for table, columns in self._rates.items():
            labels = [label for label in self.options.servers if all(label in rates for rates in columns.values())]
            if baselines := [label for label in labels if not is_gateway(label)]:
                print(f"{table} ({', '.join(columns)}), over the best llama-server for each:")
                for label in filter(is_gateway, labels):
                    print(f"  {label}: {format_ratios(columns.values(), label, baselines)}")

    def _report_latency(self, label: str, server: Server) -> None:
        # Every server gets prompts of the same lengths.
        self._word_counts = self._word_counts or calibrate_word_counts(server)
        for token_count, word_count in zip(TOKEN_COUNTS, self._word_counts, strict=True):
            latency = measure_latency(server, word_count, self.options.duration / 2)
            self._rates["1 / median latency by tokens"][str(token_count)][label] = 1 / latency.median_ms
            print(f"  {token_count} tokens: {latency}")

    def _report_throughput(self, label: str, server: Server) -> None:
        for client_count in CLIENT_COUNTS:
            throughput = measure_throughput(server, client_count, self.options.duration, self.options.seed)
            self._rates["questions/s by clients"][str(client_count)][label] = throughput.questions_per_second
            print(f"  {client_count} clients: {throughput}")
        columns = self._rates["questions/s by workload"]
        for name in self.options.workloads:
            columns[name][label] = measure_workload_rate(server, name, self.options.duration / 2, self.options.seed)
        print(f"  questions/s: {', '.join(f'{name} {columns[name][label]:.1f}' for name in columns)}")

    def _report_further_starts(self, label: str) -> None:
        with self._start_server(label, ["m"]) as server:
            print(f"  warm start: {server.start_duration_s:.1f} s")
        model_names = ["first", "second"]
        with self._start_server(label, model_names) as server:
            throughput = measure_concurrent_models(server, model_names, self.options.duration / 2, self.options.seed)
            print(f"  two models: start {server.start_duration_s:.1f} s; {throughput}; {describe_memory(server)}")

    @contextmanager
    def _start_server(self, label: str, model_names: list[str]) -> Iterator[Server]:
        kind, _, variant = label.partition(":")
        if not is_gateway(label):
            with start_llama_server(get_model_path(self.options.model, kind), variant) as server:
                yield server
            return
        model = {"source": get_model_path(self.options.model), "projector": "none", "runtime": kind}
        model |= ({"precision": variant} if variant else {}) | self.options.model_settings
        with start_gateway(dict.fromkeys(model_names, model), self._environment) as server:
            try:
                yield server
            finally:
                lines = (line for line in list(server.gateway.log) if '"status": 200' not in line)
                self._write_log(f"== {label}\n{''.join(islice(lines, MAX_LOG_LINES))}")

    @contextmanager
    def _record_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            self._write_log(f"== {name}\n{traceback.format_exc()}")
            print(f"  FAILED: {name}: {type(error).__name__}: {str(error)[-MAX_PRINTED_ERROR_CHARS:]}")

    def _write_log(self, text: str) -> None:
        with (self.options.output_directory / "servers.log").open("a") as log:
            log.write(text)


def parse_server_label(label: str) -> str:
    kind, _, variant = label.partition(":")
    if not (is_gateway(label) or (kind in WEIGHT_TYPES and variant in LLAMA_SERVER_PRESETS)):
        raise argparse.ArgumentTypeError(f"expected RUNTIME[:PRECISION] or WEIGHT_TYPE:PRESET, got {label!r}")
    return label


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=layout.MEASUREMENT_STEPS)
    parser.add_argument("--output-directory", type=Path, required=True)
    parser.add_argument(
        "--model",
        choices=[layout.TIMING_MODEL, layout.TINY_MODEL],
        default=layout.TIMING_MODEL,
        help="the tiny one is for a rehearsal",
    )
    parser.add_argument(
        "--servers",
        nargs="+",
        type=parse_server_label,
        default=DEFAULT_SERVERS,
        help="RUNTIME[:PRECISION] for decisiond, or WEIGHT_TYPE:PRESET for llama-server, "
        f"where PRESET is one of {', '.join(LLAMA_SERVER_PRESETS)}",
    )
    parser.add_argument("--model-settings", type=json.loads, default={}, metavar="JSON", help="for decisiond's model")
    parser.add_argument("--duration", type=float, default=2.5, help="seconds per client count; half that for the rest")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="for `throughput`")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the requests")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    prepare_model(options.model)
    print(f"{options.model}, seed {options.seed}")
    with tempfile.TemporaryDirectory() as cache_directory:
        run = MeasurementRun(options, cache_directory)
        for label in options.servers:
            run.measure_server(label)
    run.print_ratios()
    if run.failures:
        raise SystemExit(f"FAILED: {', '.join(run.failures)}; see servers.log")


if __name__ == "__main__":
    main()
