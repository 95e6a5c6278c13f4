"""Write every table of figures in the docs, and the plots, from the result files.

    python -m benchmarks.tables

A page holds a table between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterator

from benchmarks import reward_tables
from benchmarks.experiments import evidence, summary
from benchmarks.experiments.__main__ import Args, plan
from benchmarks.records import ROOT, Row, markdown, read_entries


def _scores(file: str, prefix: str) -> str:
    entries = read_entries(file)
    scores = (f"{v['score']:.1f}" for k, v in entries.items() if k.startswith(prefix))
    return ", ".join(scores) or "not run"


def _demo_seconds(file: str) -> float:
    """Of the slowest seed's IQL run."""
    return max(read_entries(file)[f"demo/iql/{seed}"]["seconds"] for seed in range(3))


def bundled() -> Iterator[Row]:
    yield "Robot", "Medium score", "Expert score", "Medium speed (m/s)", "Expert speed (m/s)"
    for key, found in read_entries("policies").items():
        if key.startswith("data/"):
            figures = (
                found[level][what] for what in ("score", "speed") for level in ("medium", "expert")
            )
            yield key[5:].removesuffix("-medium-expert"), *(f"{figure:.1f}" for figure in figures)


def hopper() -> Iterator[Row]:
    entries = read_entries("policies")
    first, later = entries["demo/make"]["first_seconds"], entries["demo/make"]["later_seconds"]
    yield "hopper-medium-expert, bundled data", "Score for each seed", "Seconds on 2 cores"
    yield "First `gymnasium.make` (the build), then a later one", "", f"{first:.0f}, {later:.1f}"
    yield "IQL", _scores("policies", "demo/iql"), f"{_demo_seconds('policies'):.0f}"
    yield "CQL", _scores("policies", "cql/"), f"{entries['cql/0']['seconds']:.0f}"
    yield "IQL with every label reversed", _scores("policies", "reversed/"), ""


def steering() -> Iterator[Row]:
    entries = read_entries("policies")
    yield "Scripted teacher", "Policy's speed (m/s)", "Score"
    for key, title in (
        ("steering/top", "Wants top speed, 100 random pairs"),
        ("steering/medium", "Wants the medium policy's speed, 100 random pairs"),
        ("page/50", "True return, 50 answers through the labelling page's routes"),
    ):
        yield title, f"{entries[key]['speed']:.1f}", f"{entries[key]['score']:.1f}"


def door() -> Iterator[Row]:
    entries = read_entries("policies")
    yield "Reward", "Accuracy, pretrained", "Accuracy, refined", "IQL score", "CQL score"
    scores = [_scores("policies", f"door/{agent}") for agent in ("iql", "cql")]
    for model, title, cells in (
        ("paper", "Paper's", ["not run"] * 2),
        ("bayesian", "Default", scores),
    ):
        found = entries[f"door/{model}"]
        yield title, f"{found['pretrained']:.3f}", f"{found['refined']:.3f}", *cells


def model_based() -> Iterator[Row]:
    yield "Policy", "Score in the real simulator, for each seed"
    yield "Random", _scores("model-based", "random/")
    for penalty in (0, 0.5):
        yield f"PPO, `uncertainty_penalty={penalty}`", _scores("model-based", f"penalty {penalty}/")


def horizon() -> Iterator[Row]:
    errors = {k: v for k, v in read_entries("model-based")["errors"].items() if k.isdigit()}
    yield "Steps ahead", *errors
    for index, title in enumerate(("Model", "Guessing no change")):
        yield title, *(f"{pair[index]:.2f}" for pair in errors.values())


def updates() -> Iterator[Row]:
    entries = read_entries("speed-cpu")
    yield "Update", "Path", "A second", "Times d3rlpy", "Warm-up (s)"
    paths = {
        "d3rlpy": "d3rlpy 2.8.0, float32", "eager_float32": "eager, float32",
        "tuned_float32": "compiled, float32", "tuned": "compiled, bfloat16",
        "fast_preset": "`fast` preset (smaller, eager, bfloat16)",
    }  # fmt: skip
    for agent in ("iql", "cql"):
        found = entries[agent]
        for path in (path for path in paths if path in found):
            rate, warm_up = found[path]["per_second"], found[path]["warm_up_seconds"]
            ratio = rate / found["d3rlpy"]["per_second"]
            yield agent.upper(), paths[path], f"{rate:.1f}", f"{ratio:.2f}", f"{warm_up:.1f}"


def arithmetic() -> Iterator[Row]:
    yield "Compiled, float32", "GFLOP/s", "Share of `torch.mm`'s rate", "Share of oneDNN's rate"
    for agent in ("iql", "cql"):
        rates = read_entries("speed-cpu")[agent]["float32_gflops"]
        shares = (f"{rates['update'] / rates[k]:.0%} of {rates[k]:.0f}" for k in ("default", "our"))
        yield agent.upper(), f"{rates['update']:.0f}", *shares


def paper_cost() -> Iterator[Row]:
    return summary.cost(plan(Args("paper")))


def envs() -> Iterator[Row]:
    found = read_entries("speed-cpu")["envs"]
    yield "Env", "Steps a second", "Times MuJoCo on as many cores"
    for key, title, cores in (
        ("mujoco", "MuJoCo's Hopper-v5, one core", 1),
        ("single", "One `ModelEnv`", 1),
        ("batch_float32", "1,024 batched, float32", found["cores"]),
        ("batch_auto", "1,024 batched, bfloat16 hidden layers", found["cores"]),
    ):
        rate = found[key]["per_second"]
        yield title, f"{rate:,.0f}", f"{rate / cores / found['mujoco']['per_second']:.1f}"


def waits() -> Iterator[Row]:
    entries, page = read_entries("speed-cpu"), read_entries("policies")["page/50"]
    yield "Wait", "Seconds"
    yield from (
        (f"`{command}`", f"{s:.2f}")
        for command, s in entries["imports"].items()
        if command != "context"
    )
    for model, title in (("bayesian", "the default reward"), ("paper", "the paper's reward")):
        yield f"Fit {title} to 100 exact hopper labels", f"{entries['rewards'][model]:.2f}"
    yield (
        "The labelling page's next pair: median, longest",
        f"{page['median_wait']:.2f}, {page['longest_wait']:.2f}",
    )


def xeon() -> Iterator[Row]:
    speed, runs = read_entries("xeon/speed-cpu"), read_entries("xeon/policies")

    def times(part: str, ours: str, peer: str, cores: int = 1) -> str:
        return f"{speed[part][ours]['per_second'] / speed[part][peer]['per_second'] / cores:.2f}"

    rates, fits = speed["cql"]["float32_gflops"], speed["rewards"]
    slowest = _demo_seconds("xeon/policies")
    yield "On the Xeon", "Measured"
    yield "IQL, compiled: times d3rlpy", times("iql", "tuned_float32", "d3rlpy")
    yield "CQL, compiled: times d3rlpy", times("cql", "tuned_float32", "d3rlpy")
    yield "CQL, compiled: share of `torch.mm`'s rate", f"{rates['update'] / rates['default']:.0%}"
    yield "CQL, `fast` preset: times d3rlpy", times("cql", "fast_preset", "d3rlpy")
    yield "One `ModelEnv`: times MuJoCo", times("envs", "single", "mujoco")
    batched = times("envs", "batch_float32", "mujoco", speed["envs"]["cores"])
    yield "1,024 batched: times MuJoCo on as many cores", batched
    yield "The default reward's fit: times the paper's", f"{fits['paper'] / fits['bayesian']:.1f}"
    yield "The demo's build (s)", f"{runs['demo/make']['first_seconds']:.0f}"
    yield "The demo's IQL (s); scores", f"{slowest:.0f}; {_scores('xeon/policies', 'demo/iql')}"
    yield "CQL (s); score", f"{runs['cql/0']['seconds']:.0f}; {_scores('xeon/policies', 'cql/')}"


def scale() -> Iterator[Row]:
    yield "Steps", "Load, build, export (s)", "Peak memory (GB)", "Refit (s)", "Choose a pair (s)"
    for steps, found in read_entries("scale").items():
        yield (
            f"{int(steps):,}",
            f"{found['seconds']:.0f}",
            f"{found['peak_gb']:.2f}",
            f"{found['refit_seconds']:.2f}",
            f"{found['choice_seconds']:.2f}",
        )


_TABLES: list[Callable[[], Iterator[Row]]] = [
    bundled, hopper, steering, door, model_based, horizon, updates, arithmetic, paper_cost, envs,
    waits, xeon, scale, evidence.overview, evidence.variants, evidence.tasks, evidence.model_errors,
    reward_tables.targets, reward_tables.active, reward_tables.curves, reward_tables.refinement,
    reward_tables.headline,
]  # fmt: skip
TABLES = {table.__name__: table for table in _TABLES}


def filled(page: str) -> str:
    def render(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{markdown(TABLES[match[1]]())}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", render, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
    reward_tables.plot(ROOT / "docs/images/accuracy.png")
    evidence.plot(ROOT / "docs/images/scores.png")
