"""The channels that a player can plot: their names, their scales and the user's choice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from lease_envs.base.errors import LeaseError
from lease_envs.builds.build import Build
from lease_envs.data.features import KINDS
from lease_envs.data.transitions import Transitions

MIN_SHARE = 0.01
MAX_MAIN_INPUTS = 6
# Shells take brackets for patterns, so observation5 and plain 5 are accepted too.
_NUMBERED = re.compile(r"(observation|action)?s?\[?([0-9]{1,9})\]?")


@dataclass(frozen=True)
class Channel:
    """One input of the reward: a column of observations and actions side by side."""

    key: str
    title: str
    shown: bool
    low: float
    """With `high`, the scale of its plots: the data's range without far outliers."""
    high: float


def columns_named(data: Transitions, text: str) -> list[int]:
    """The inputs that a name, a pattern of names or a number such as `action[0]` stands for."""
    names = data.input_names
    width = data.observations.shape[1]
    for known in (names, [*data.observation_names, *data.action_names]):
        if text in known:
            return [column for column, name in enumerate(known) if name == text]
    if match := _NUMBERED.fullmatch(text.lower()):
        columns = range(width, len(names)) if match[1] == "action" else range(width)
        return list(columns[int(match[2]) :][:1])
    pattern = text.replace("[", "[[]")
    return [column for column, name in enumerate(names) if fnmatchcase(name, pattern)]


def _titles(data: Transitions, chosen: Sequence[str]) -> dict[int, str]:
    titles: dict[int, str] = {}
    for text in chosen:
        # A name can hold an equals sign of its own.
        cuts = [len(text), *(found.start() for found in re.finditer("=", text))]
        for cut in cuts:
            if columns := columns_named(data, text[:cut].strip()):
                titles |= dict.fromkeys(columns, text[cut + 1 :].strip())
                break
        else:
            name = text.partition("=")[0].strip()
            names = data.input_names
            near = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
            raise LeaseError(
                f"There is no channel {name!r}.{near} Write NAME or NAME=Title, where NAME is "
                f"observation[N] with N up to {data.observations.shape[1] - 1}, action[N] with N "
                f"up to {data.actions.shape[1] - 1}, or one of: {', '.join(names)}."
            )
    return titles


def channels(data: Transitions, chosen: Sequence[str] = ()) -> list[Channel]:
    """Every channel. `chosen` picks some, and may give them titles, as `knee=Left knee`."""
    titles = _titles(data, chosen)
    inputs = data.inputs(data.spread_rows(20_000)).astype(float)
    least, low, high, greatest = np.quantile(inputs, [0, 0.01, 0.99, 1], axis=0)
    margin = np.where(high > low, high - low, np.inf)
    lows = np.maximum(least, low - margin)
    highs = np.minimum(greatest, high + margin)
    return [
        Channel(name, titles.get(i) or name, i in titles, float(lows[i]), float(highs[i]))
        for i, name in enumerate(data.input_names)
    ]


def main_features(build: Build) -> dict[int, float]:
    """The share of each of the reward's main inputs. Discrete actions count as one, the first."""
    kinds = [feature.kind for feature in build.reward_features.listed]
    shares: dict[int, float] = {}
    for row in build.manifest["results"]["main_inputs"]:
        # The first release kept only a name such as observation[5].
        column = row["column"] if "column" in row else columns_named(build.data, row["input"])[0]
        if build.discrete and kinds[column] == "action":
            column = kinds.index("action")
        shares[column] = shares.get(column, 0) + row["share"]
    ranked = sorted(shares.items(), key=lambda item: -item[1])[:MAX_MAIN_INPUTS]
    return {column: share for column, share in ranked if share >= MIN_SHARE}


def main_inputs(build: Build) -> list[int]:
    """The channels that the reward's main inputs are made of."""
    columns = []
    for place in main_features(build):
        kind, column, other = build.reward_features.listed[place]
        columns.append(column + len(build.channels.readings) * KINDS[kind].of_action)
        columns += [other] if kind == "distance" else []
    return [*dict.fromkeys(columns)]
