"""Sends the same seeded traffic to decisiond and to llama-server, in turn, and compares their speed and memory.

Every round has new texts, so no whole request ever repeats.
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load_generator import run_clients
from benchmarks.ratios import format_ratios
from benchmarks.servers import TUNED_PRESET, Server, get_peak_megabytes, start_gateway, start_llama_server
from benchmarks.trie_floor import TrieFloor
from tests.harness import Gateway
from tests.models import llama_server_options
from tests.models.converted import WEIGHT_TYPES, get_model_path
from tests.workloads import WORKLOADS, Lanes, photo

GATEWAY_SETTINGS = {"decisiond": {}, "decisiond, runtime: llama.cpp": {"runtime": "llama.cpp"}}
BASELINE_PRESETS = {"llama-server": "default", "llama-server, tuned": TUNED_PRESET}
ALL_WORKLOADS = WORKLOADS | {"photo": photo}

RatesByWorkload = dict[str, dict[str, float]]


def measure_question_rate(url: str, lanes: Lanes) -> float:
    # The previous server's threads spin for a moment after a forward pass.
    time.sleep(0.1)
    return run_clients(url, lanes).questions_per_second


def start_servers(stack: ExitStack, projector: Path | None, options: argparse.Namespace) -> dict[str, Server]:
    servers = {}
    for label, settings in GATEWAY_SETTINGS.items():
        if label not in options.without:
            model = {"source": get_model_path(options.model), "projector": projector or "none", **settings}
            servers[label] = stack.enter_context(start_gateway({"m": model}))
            print(f"{label}: {servers[label].describe_runtime()}")
    arguments = ["--mmproj", str(projector), *llama_server_options(options.model)] if projector else []
    for weight_type in options.server_weights or [None]:
        for label, preset in BASELINE_PRESETS.items():
            if label not in options.without:
                server = start_llama_server(get_model_path(options.model, weight_type), preset, *arguments)
                servers[f"{label}, {weight_type}" if weight_type else label] = stack.enter_context(server)
    for server in servers.values():
        run_clients(server.url, [WORKLOADS["single"](random.Random("warm-up"), 1)[0][:2]])
    return servers


def count_batched_tokens(gateway: Gateway) -> float:
    """Return the number of tokens that workers ran for requests, with padding."""
    metrics = gateway.metrics()
    return metrics("worker_tokens_total") - metrics("overhead_tokens_total", reason="probe")


def measure_median_rates(servers: dict[str, Server], rounds: list[Lanes]) -> dict[str, float]:
    rates = {label: [] for label in servers}
    for round_index, lanes in enumerate(rounds):
        # Alternating the order keeps a drift in the machine's speed from favouring one server.
        for label in reversed(servers) if round_index % 2 else servers:
            rates[label].append(measure_question_rate(servers[label].url, lanes))
    return {label: statistics.median(values) for label, values in rates.items()}


def run_workloads(servers: dict[str, Server], lower_bound: TrieFloor, options: argparse.Namespace) -> RatesByWorkload:
    """Return each server's median questions a second, by workload."""
    print(f"seed {options.seed}; questions a second, median of {options.rounds} rounds")
    print(f"| workload | {' | '.join(servers)} | tokens run / trie |")
    results, gateway = {}, servers["decisiond"].gateway
    for name in options.only:
        rngs = (random.Random(f"{options.seed}/{name}/{index}") for index in range(options.rounds))
        rounds = [ALL_WORKLOADS[name](rng, options.scale) for rng in rngs]
        initial_token_count = count_batched_tokens(gateway)
        results[name] = measure_median_rates(servers, rounds)
        trie_token_count = lower_bound.tokens(request for lanes in rounds for lane in lanes for request in lane)
        token_ratio = (count_batched_tokens(gateway) - initial_token_count) / trie_token_count
        rates = " | ".join(f"{rate:.2f}" for rate in results[name].values())
        print(f"| {name} | {rates} | {token_ratio:.3f} |", flush=True)
    return results


def print_summary(results: RatesByWorkload, servers: dict[str, Server]) -> None:
    baselines = [label for label, server in servers.items() if not server.gateway]
    baseline_groups = {label: [label] for label in baselines}
    if len(baselines) > 1:
        baseline_groups["the best llama-server for each workload"] = baselines
    for label in (label for label, server in servers.items() if server.gateway):
        for group_name, group in baseline_groups.items():
            print(f"{label} over {group_name}: {format_ratios(results.values(), label, group)}")
    for label, server in servers.items():
        print(f"peak resident memory of {label}: {get_peak_megabytes(*server.get_pids()):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="lfm2-d1-350m", help="a timing model, or a family's tiny model")
    parser.add_argument("--only", nargs="+", choices=ALL_WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", choices=[*list(GATEWAY_SETTINGS)[1:], *BASELINE_PRESETS], default=[])
    parser.add_argument(
        "--server-weights", nargs="+", choices=WEIGHT_TYPES, help="llama-server's weight types (default: the model's)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the requests in a round")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--chart", type=Path, metavar="SVG")
    options = parser.parse_args()
    model_path = get_model_path(options.model).resolve()
    projector = model_path.with_suffix(".mmproj.gguf") if "photo" in options.only else None
    with ExitStack() as stack:
        servers = start_servers(stack, projector, options)
        results = run_workloads(servers, TrieFloor(model_path, projector), options)
        print_summary(results, servers)
    if options.chart:
        from benchmarks.chart import draw_chart

        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
