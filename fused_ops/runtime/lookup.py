"""The one place where a launch gets its block config."""

import functools
import math
from pathlib import Path

from fused_ops.backends.targets import Target
from fused_ops.errors import ArgumentError, warn_once
from fused_ops.runtime import tiling, tuned_tables
from fused_ops.runtime.scope import Site, forget_plans
from fused_ops.runtime.tiling import Config, Problem
from fused_ops.runtime.tuned_tables import Entry

STORED_SOURCES = ("user", "shipped")
_rejected: dict[tuple[str, str, Target], list[Config]] = {}  # by kernel, variant and target


def reject(problem: Problem, target: Target, config: Config) -> None:
    """The device's compiler has refused this stored config. Later plans pass over it, at any shape."""
    _rejected.setdefault((problem.kernel, problem.variant, target), []).append(config)
    forget_plans()


def table_paths(site: Site) -> dict[str, Path]:
    folders = {"user": tuned_tables.user_dir(site.config_dir), "shipped": tuned_tables.SHIPPED_DIR}
    return {source: tuned_tables.path_in(folder, site.target) for source, folder in folders.items()}


def _suits(entry: Entry, problem: Problem, site: Site) -> bool:
    if (entry["kernel"], entry["variant"]) != (problem.kernel, problem.variant):
        return False
    family = tiling.FAMILIES[problem.kernel]
    if family == "list":
        return True
    width, tuned_width, block_h = problem.shape[2], entry["shape"][2], entry["config"]["block_h"]
    if not site.backend.tiles_suit_nearby_widths and family != "sums":
        return width == tuned_width
    stays_on_chip = (block_h >= width) == (block_h >= tuned_width)
    return tuned_width / 2 < width < tuned_width * 2 and (family != "norm" or stays_on_chip)


def _distance(entry: Entry, problem: Problem) -> tuple[float, float]:
    """The last size counts first: it is H, or a list's number of elements."""
    gaps = [abs(math.log(tuned / max(size, 1))) for tuned, size in zip(entry["shape"], problem.shape, strict=True)]
    return gaps[-1], sum(gaps[:-1])


def _stored(problem: Problem, site: Site) -> tuple[Config, str]:
    if tiling.FAMILIES[problem.kernel] != "fixed":
        for source, path in table_paths(site).items():
            entries = [entry for entry in tuned_tables.load(path, site.target) if _suits(entry, problem, site)]
            for entry in sorted(entries, key=lambda entry: _distance(entry, problem)):
                fault = site.backend.buffer_fault(problem, entry["config"], site.target)
                config = tiling.for_backend(entry["config"], site.backend.own_parameters)
                if fault is not None:
                    warn_once(f"the tuned table {path} has an impossible config for {problem.kernel}: {fault}.")
                elif config not in _rejected.get((problem.kernel, problem.variant, site.target), ()):
                    return config, source
    return site.backend.heuristic(problem, site.target), "heuristic"


@functools.lru_cache(maxsize=4096)
def look_up(problem: Problem, site: Site) -> tuple[Config, str]:
    """The config and its source: an override, the user's table, the shipped table or the heuristic."""
    config, source = _stored(problem, site)
    overrides = {name: value for kernel, name, value in site.overrides if kernel == problem.kernel}
    if not overrides:
        return config, source
    config = tiling.for_backend({**config, **overrides}, site.backend.own_parameters)
    fault = site.backend.config_fault(problem.kernel, config, site.target)
    if fault := fault or site.backend.buffer_fault(problem, config, site.target):
        raise ArgumentError(f"use_config({problem.kernel!r}) gives an impossible config: {fault}")
    return config, "override"
