"""One run of an experiment, from its build to its result."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import lease_envs
from benchmarks.experiments.variants import VARIANTS
from benchmarks.records import SHARED, context, digest
from benchmarks.rewards import CROWD
from benchmarks.walkers import logged_score
from lease_agents import cql, iql
from lease_envs import PRESETS, TASKS, Build, RunFolder, load_build, remove_build
from lease_envs.builds.names import build_names

AGENTS: dict[str, Any] = {"cql": cql, "iql": iql}


@dataclass(frozen=True)
class Job:
    task: str
    agent: str
    variant: str
    seed: int
    preset: str = "fast"
    data: str = "offline"
    """`d4rl`, or `offline`: bundled locomotion data, and the recorded Adroit files."""
    build_settings: dict[str, Any] = field(default_factory=dict)
    agent_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Ends in a digest of the resolved settings, so that a changed default makes a new run."""
        recipe = self.recipe(self.variant)
        given = {key: value for key, value in recipe.items() if key in PRESETS["fast"].flat()}
        build = PRESETS[self.preset].updated(**given).for_task(TASKS[self.task])
        flags = self.agent_settings | VARIANTS[self.variant].agent
        agent = replace(AGENTS[self.agent].PRESETS[self.preset], **flags)
        stem = f"{self.task}-{self.agent}-{self.variant}-{self.seed}"
        return f"{stem}-{digest(self.data, build, agent)}"

    def recipe(self, variant: str) -> dict[str, Any]:
        """The arguments of `lease_envs.build`."""
        task = TASKS[self.task]
        recipe: dict[str, Any] = {
            "task": self.task,
            "preset": self.preset,
            "seed": self.seed,
            "folds": 0,
        }
        recipe |= {"num_labels": 100, **self.build_settings, **VARIANTS[variant].build}
        crowd = task.crowd_labels if self.data == "d4rl" else self.task == "door-human"
        if self.data == "d4rl":
            recipe["source"] = "d4rl"
        elif not task.bundled_policies:
            recipe["dataset"] = SHARED / f"recorded/{self.task}.hdf5"
            recipe["labels"] = CROWD if crowd else None
        if crowd:  # The crowd makes its own mistakes, and its last 200 of 2,000 are held out.
            count = min(recipe["num_labels"], 1800)
            recipe |= {"num_labels": count, "test_labels": 200, "mistake_rate": 0.0}
        if recipe["model"] == "bayesian":
            recipe["folds"] = 5  # As in a user's build.
        return recipe


def _build(job: Job, variant: str) -> Build:
    """The two recipes that most variants use are built once and kept. Others are the job's own."""
    recipe = job.recipe(variant)
    shared = recipe in (job.recipe("default"), job.recipe("lease"))
    name = f"experiment-{job.task}-{digest(recipe, PRESETS[job.preset])}" if shared else job.name
    return lease_envs.build(name, **recipe)


def run_job(job: Job, runs: Path) -> dict[str, Any]:
    """Train, going on from a checkpoint in `runs` if there is one, and return the result."""
    # One lasting build holds the dynamics. Its lock makes other workers wait instead of training
    # them too, and each variant's own build then finds them in the store.
    anchor = _build(job, "default")
    reuses = job.recipe(job.variant) == job.recipe("default")
    built = anchor if reuses else _build(job, job.variant)
    flags = job.agent_settings | VARIANTS[job.variant].agent
    refined = f"{job.name}-refined"
    folder = runs / job.name
    agent = AGENTS[job.agent]
    flags["resume" if RunFolder(folder).has_checkpoint else "run_folder"] = folder
    flags["save_build"] = refined if flags["refine"] else None
    flags |= {"env_id": f"LEASE-{built.name}", "seed": job.seed}
    result = agent.train(replace(agent.PRESETS[job.preset], **flags))
    learned = (load_build(refined) if flags["refine"] else built).manifest["results"]
    held_out = learned.get("held_out", {})
    return {
        "job": asdict(job),
        **context(),
        "source": built.manifest["source"],
        **{key: built.manifest[key] for key in ("data", "labels")},
        "build_settings": built.manifest["settings"],
        "agent_settings": result["settings"],
        "refinement": learned["refinement"],
        "evaluations": result["evaluations"],
        "figures": {
            "score": result["score"],
            "logged_score": None if built.true_rewards is None else logged_score(built),
            "model_error": learned["dynamics"]["held_out_error"],
            "pretrained_accuracy": held_out.get("accuracy", {}).get("pretrained"),
            "accuracy": held_out.get("accuracy", {}).get("selected"),
            "pseudo_label_accuracy": held_out.get("pseudo_label_accuracy"),
        },
    }


def clean_up(job: Job) -> None:
    """Remove the job's own builds, each of which holds a copy of the data."""
    for name in {job.name, f"{job.name}-refined"} & {*build_names()}:
        remove_build(name)
