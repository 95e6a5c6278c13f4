"""Write every table of figures in the docs from the result files.

    python -m benchmarks.tables

A page holds a table between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterator

from benchmarks import (
    bundled,
    generated_pairs,
    reading,
    reward_tables,
    stock,
    verdicts,
    waiting,
    walkers,
)
from benchmarks.demonstrations import cloning, ranking, video
from benchmarks.experiments import evidence
from benchmarks.field import figures
from benchmarks.records import ROOT, Row, markdown, read_entries


def updates() -> Iterator[Row]:
    entries = read_entries("speed-cpu")
    yield "Update", "Path", "A second", "Times d3rlpy", "Warm-up (s)"
    paths = {
        "d3rlpy": "d3rlpy 2.8.0, float32",
        "eager_float32": "eager, float32",
        "tuned_float32": "compiled, float32",
        "tuned": "compiled, `--precision auto`",
        "fast_preset": "`fast` preset (smaller, eager)",
    }
    for agent in ("iql", "cql"):
        found = entries[agent]
        for path in (path for path in paths if path in found):
            rate = found[path]["per_second"]
            warm_up = found[path]["warm_up_seconds"]
            ratio = rate / found["d3rlpy"]["per_second"]
            yield agent.upper(), paths[path], f"{rate:.1f}", f"{ratio:.2f}", f"{warm_up:.1f}"


def envs() -> Iterator[Row]:
    found = read_entries("speed-cpu")["envs"]
    yield "Env", "Steps a second", "Times MuJoCo on as many cores"
    for key, title in (
        ("single", "One `ModelEnv`"),
        ("batch_float32", "1,024 batched, float32"),
        ("batch_auto", '1,024 batched, `precision="auto"`'),
    ):
        rate = found[key]["per_second"]
        cores = 1 if key == "single" else found["cores"]
        yield title, f"{rate:,.0f}", f"{rate / cores / found['mujoco']['per_second']:.1f}"


def shortcuts() -> Iterator[Row]:
    yield "Shortcut", "A second, with it", "Without it", "Speed-up"
    titles = {"single_row": "One `ModelEnv` step, with the models folded for one row"}
    entry = read_entries("speed-cpu")["shortcuts"]
    for key, title in titles.items():
        fast, plain = (entry[key][way]["per_second"] for way in ("with", "without"))
        yield title, f"{fast:,.0f}", f"{plain:,.0f}", f"{fast / plain:.2f}"


def scale() -> Iterator[Row]:
    yield "Steps", "Load, build, export (s)", "Peak memory (GB)", "Refit (s)", "Choose a pair (s)"
    for steps, found in read_entries("scale").items():
        yield (
            f"{int(steps):,}",
            f"{found['seconds']:.0f}",
            f"{found['peak_gb']:.2f}",
            f"{found['refit_seconds']:.2f}",
            f"{found['choice_seconds']:.3f}",
        )


def three_uses() -> Iterator[Row]:
    """The README's scores on hopper-medium-expert."""
    runs = figures.by_set("stock")[waiting.FIRST_TASK]
    first_use = figures.by_set("waiting")["first-use"]

    def score(agent: str, figure: str = "score") -> str:
        return figures.mean([run[figure] for run in runs if run["agent"] == agent])

    yield "Use", f"Real score (the logs have {figures.mean([run['logs'] for run in runs])})"
    parts = f"the clone alone has {score('PPO', 'guide')}, and all of PPO's corrections"
    ppo = f"{score('PPO')} ({parts} {score('PPO', 'unguarded')})"
    yield "The env, with stable-baselines3's PPO as above", ppo
    cql = figures.mean([run["scores"]["cql"] for run in first_use])
    yield f"`python lease_agents/cql.py --env-id LEASE-{waiting.FIRST_TASK}`", cql
    yield "The dataset, with d3rlpy's IQL: `python examples/with_d3rlpy.py`", score("d3rlpy")


_TABLES: list[Callable[[], Iterator[Row]]] = [
    three_uses,
    figures.field_headline,
    figures.field,
    figures.ordinary,
    figures.ordinary_headline,
    figures.changed_plants,
    walkers.walkers,
    stock.stock,
    stock.examples,
    verdicts.verdicts,
    verdicts.choices,
    ranking.ranked,
    video.watching,
    cloning.cloned,
    reward_tables.targets,
    evidence.variants,
    evidence.table_five,
    generated_pairs.generated_by_task,
    generated_pairs.generated_by_variant,
    generated_pairs.pseudo_labels,
    bundled.bundled,
    waiting.waiting,
    updates,
    envs,
    shortcuts,
    scale,
    reading.reading,
]
TABLES = {table.__name__: table for table in _TABLES}


def filled(page: str) -> str:
    def render(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{markdown(TABLES[match[1]]())}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", render, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
