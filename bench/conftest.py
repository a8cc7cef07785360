"""Prints, for each benchmark group, how ours compares with its fastest peer in the same run.

A benchmark's `variant` parameter is "ours", "limit" (work that bounds ours from below), or a peer.
"""

import os
from collections import defaultdict

import pytest
import torch

import unitfast


@pytest.fixture
def measure(benchmark):
    """measure(group, work, rounds) times `work()` after warming it up."""

    def run(group, work, rounds):
        benchmark.group = group
        benchmark.pedantic(work, rounds=rounds, warmup_rounds=2)

    return run


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["backend"] = unitfast.UnitModule().active_backend()
    machine_info["warm_allocator"] = os.environ.get("MALLOC_MMAP_MAX_") == "0"


def pytest_terminal_summary(terminalreporter, config):
    groups = defaultdict(dict)
    for result in config._benchmarksession.benchmarks:
        if result and "variant" in (result.params or {}):
            groups[result.group][result.params["variant"]] = 1e3 * result.stats.median
    for group, medians in groups.items():
        ours, limit = medians.pop("ours", None), medians.pop("limit", None)
        if ours and medians:
            peer = min(medians, key=medians.get)
            line = f"{group}: {ours:.1f} ms, {medians[peer] / ours:.1f}x faster than {peer} ({medians[peer]:.1f} ms)"
            terminalreporter.write_line(
                line + (f", {ours / limit:.1f}x the limit ({limit:.1f} ms)" if limit else "")
            )
