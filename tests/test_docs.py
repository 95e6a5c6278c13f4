"""The docs' examples, and the package as users install it."""

import contextlib
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from importlib import import_module
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lease_envs
from lease_agents import flags
from lease_envs import cli
from tests import plant, toy
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def copy_source(folder):
    patterns = shutil.ignore_patterns(".*", "build", "site", "*.egg-info", "__pycache__")

    def ignored(parent, names):
        return patterns(parent, names) | ({"runs"} if Path(parent) == ROOT else set())

    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


def install(source, folder):
    """A new venv that holds `source`, and borrows only its dependencies from this one."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
    subprocess.run([*pip, "--no-deps", source], check=True, env=os.environ | {"PYTHONPATH": ""})
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    def run(program, *arguments):
        command, env = [folder / "bin" / program, *arguments], os.environ | {"PYTHONPATH": ""}
        return subprocess.check_output(command, text=True, env=env)

    assert run("python", "-c", "import lease_envs; print(lease_envs.__file__)").startswith(
        str(folder)
    )
    return run


SHORTER_BUILD = """
from lease_envs.settings import PRESETS
PRESETS["fast"] = PRESETS["fast"].updated(
    bundled_steps=20_000, dynamics_steps=100, cloning_steps=100, generated_pairs=500, folds=0
)
"""
TINY_BUILD = f"""
from lease_envs.settings import PRESETS
PRESETS["fast"] = PRESETS["fast"].updated(bundled_steps=2000, max_episode_steps=100, **{toy.TINY})
"""


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_readme_runs_from_a_built_wheel(tmp_path, whole):
    copy_source(tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-w", "source"], check=True)
    run = install(*tmp_path.glob("source/dist/*.whl"), tmp_path / "venv")
    sizes = SHORTER_BUILD if whole else TINY_BUILD
    run("python", "-c", sizes + blocks(ROOT / "README.md", "python").replace("80_000", "1"))
    assert "bundled (recorded from our policies" in run("lease", "show", "hopper-medium-expert")
    if whole:
        demo = ["--env-id", "LEASE-hopper-medium-expert", "--steps", "2500"]
        printed = run("python", "-m", "lease_agents.iql", *demo)
        assert float(printed.splitlines()[-1].removeprefix("Normalised score:")) >= 90
    (package,) = tmp_path.glob("venv/lib/*/site-packages/lease_envs")
    assert (package / "apps/labelling/static/page.js").exists() and (
        package / "apps/report/report.html"
    ).exists()


HIDING = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in {hidden} else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


@pytest.mark.slow
def test_the_readmes_install_line_brings_all_that_its_commands_import(tmp_path):
    """The commands run here with every package hidden that the line would not install."""
    extras = re.search(r'pip install "\.\[(.*?)]"', (ROOT / "README.md").read_text())[1].split(",")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        *(line for extra in extras for line in project["optional-dependencies"][extra]),
    ]
    installed = closure(map(Requirement, wanted)) | {"lease-rl"}
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if not installed & {*map(canonicalize_name, owners)}
    ]
    assert {"zarr", "d3rlpy", "onnxruntime"} <= {*hidden}
    Path("sitecustomize.py").write_text(HIDING.format(hidden=hidden))
    logs = plant.logs().assign(MODE="AUTO")
    logs.to_csv("plant.csv", index=False)
    episodes = {
        "terminals": logs["run"] < 0,
        "timeouts": logs.index % 100 == 99,
        "rewards": -(logs["PV"] - logs["SP"]).abs(),
    }
    episodes |= dict.fromkeys(("observations", "actions", "next_observations"), logs[["PV"]])
    toy.write_labels(
        Path("labels.csv"), {key: np.asarray(value) for key, value in episodes.items()}
    )
    Path("demos").mkdir()
    shutil.copy("plant.csv", "demos")
    Path("stars.csv").write_text("episode,rating\n0,1\n1,5\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    more = {
        "build": toy.flags(plant.SMALL),
        "lease_agents.improve": ["--minutes", "0.001"],
        "label": ["--help"],
        "deploy": ["--force"],
        "rank": ["--observations", "PV", "SP", "--actions", "Valve", "--episode", "run"],
    }
    lines = blocks(ROOT / "README.md", "sh").replace("\\\n", "").splitlines()
    commands = [
        shlex.split(line, comments=True) for line in lines if line.startswith(("lease", "python"))
    ]
    for program, *words in commands:
        words = words[1:] if program == "python" else ["lease_envs", *words]
        extra = more.get(words[0]) or more.get(words[1], [])
        subprocess.run([sys.executable, "-m", *words, *extra], env=environment, check=True)
    assert Path("policy.onnx").exists() and Path("plant-report.html").exists()
    assert Path("ranked/ranking.html").exists()


def closure(requirements, found=None):
    found = set() if found is None else found
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name not in found or requirement.extras:
            found.add(name)
            with contextlib.suppress(PackageNotFoundError):
                needs = map(Requirement, requires(name) or ())
                extras = requirement.extras or {""}
                closure(
                    [
                        r
                        for r in needs
                        if not r.marker or any(r.marker.evaluate({"extra": e}) for e in extras)
                    ],
                    found,
                )
    return found


@pytest.mark.slow
def test_the_package_runs_when_installed_from_a_git_url(builds, tmp_path):
    source = copy_source(tmp_path)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    run = install(f"git+{source.as_uri()}", tmp_path / "venv")
    code = "import gymnasium; print(gymnasium.make('lease_envs:LEASE-hop-v0').reset()[0].shape)"
    assert run("python", "-c", code) == "(11,)\n"
    assert "toy-paper" in run("lease", "list")
    printed = run("python", "-m", "lease_agents.iql", "--env-id", "LEASE-hop", "--steps", "5")
    assert printed.splitlines()[-1].startswith("Normalised score:")


@pytest.mark.slow
def test_the_guide_ends_in_a_controller_that_beats_its_pi_loop():
    names = {}
    exec(blocks(ROOT / "docs/own-robot.md", "python"), names)
    assert names["built"].true_rewards is None
    assert names["result"]["estimate"]["verdict"] == "better than the logs"
    assert names["errors"]["Deployed"] < 0.8 * names["errors"]["PI"]
    assert [problem.kind for problem in names["problems"]] == ["unexcited"]
    assert abs(names["first_move"]) <= 5 and abs(names["offset"]) < 0.1 and names["has_held"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for line in blocks(page, "sh").replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        agent = re.search(r"lease_agents[./](iql|cql|ppo|rebrac|bptt|bc|pid|improve)", line)
        if words[:1] == ["lease"]:
            parsed = repr(cli.parse(words[1:]))  # No value is dropped on the way.
            assert all(word in parsed for word in words[2:] if not word.startswith("--"))
        elif agent and "--resume" not in words:
            presets = import_module(f"lease_agents.{agent[1]}").PRESETS
            args = flags.parse(
                agent[1], presets, shlex.split(line.split(agent[0])[1], True)[".py" in line :]
            )
            assert args.env_id or args.dataset_id


def test_the_published_figures_are_those_of_the_result_files():
    from benchmarks.tables import filled

    for page in PAGES:
        assert filled(page.read_text()) == page.read_text(), "run: python -m benchmarks.tables"


def test_the_pictures_stay_small():
    assert 0 < sum(path.stat().st_size for path in Path(ROOT, "docs/images").iterdir()) < 2_000_000


def test_the_example_agent_learns_what_the_labels_want(builds):
    names = {}
    exec(blocks(ROOT / "docs/architecture.md", "python"), names)
    names["train"]("LEASE-toy", "policy.safetensors")
    assert lease_envs.load_policy("policy.safetensors")([1000, 1001])[1] > 3
