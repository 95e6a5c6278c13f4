"""What a build's reward mostly depends on. `lease show`, the page and the report all say this."""

from lease_envs.builds.build import Build
from lease_envs.data.features import KINDS

MIN_SHARE = 0.01
MAX_MAIN_INPUTS = 6


def main_features(build: Build) -> dict[int, float]:
    """The share of each of the reward's main inputs. Discrete actions count as one, the first."""
    kinds = [feature.kind for feature in build.reward_features.listed]
    shares: dict[int, float] = {}
    for row in build.manifest["results"]["main_inputs"]:
        column = row["column"] if "column" in row else _column_named(build, row["input"])
        if build.discrete and kinds[column] == "action":
            column = kinds.index("action")
        shares[column] = shares.get(column, 0) + row["share"]
    ranked = sorted(shares.items(), key=lambda item: -item[1])[:MAX_MAIN_INPUTS]
    return {column: share for column, share in ranked if share >= MIN_SHARE}


def _column_named(build: Build, name: str) -> int:
    """The first release kept only a name such as observation[5]."""
    kind, _, number = name.removesuffix("]").partition("[")
    return int(number) + len(build.channels.readings) * (kind == "action")


def feature_title(build: Build, column: int) -> str:
    is_choice = build.discrete and build.reward_features.listed[column].kind == "action"
    return "the action" if is_choice else build.reward_features.names[column]


def main_inputs(build: Build) -> list[int]:
    """The channels that the reward's main inputs are made of."""
    columns = []
    for place in main_features(build):
        kind, column, other = build.reward_features.listed[place]
        columns.append(column + len(build.channels.readings) * KINDS[kind].of_action)
        columns += [other] if kind == "distance" else []
    return [*dict.fromkeys(columns)]
