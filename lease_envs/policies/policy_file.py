"""Reading and writing policy.safetensors, as the fields of a `Policy`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lease_envs.base.arrays import Arrays, arrays_under, from_named_arrays, named_arrays
from lease_envs.base.errors import LeaseError
from lease_envs.base.files import require_known_format, write_atomically
from lease_envs.data.channels import Channels, numbered
from lease_envs.policies.chunking import Chunking
from lease_envs.policies.familiarity import Coverage
from lease_envs.policies.integral_action import IntegralAction
from lease_envs.policies.monitor import Monitor
from lease_envs.policies.networks import Layers

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = 4
_PARTS: dict[str, Any] = {"integral_action": IntegralAction, "monitor": Monitor}
_SCALERS = ("observation_mean", "observation_std", "action_low", "action_high")
_OF_THE_CORRECTION = ("correction_activation", "correction_squash")


def policy_file(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path


def write(
    fields: Mapping[str, Any], path: str | PathLike[str], provenance: Mapping[str, str]
) -> None:
    arrays = {name: fields[name] for name in (*_SCALERS, "reach", "usual_readings")}
    if coverage := fields["coverage"]:
        arrays |= {"points": coverage.points, "radius": coverage.radius}
        arrays |= {"coverage_mean": coverage.mean, "coverage_std": coverage.std}
    for part in filter(fields.get, _PARTS):
        arrays |= {f"{part}/{name}": array for name, array in named_arrays(fields[part])}
    for prefix, layers in (("", fields["layers"]), ("correction_", fields["correction"] or [])):
        for index, (weight, bias) in enumerate(layers):
            arrays |= {f"{prefix}weight_{index}": weight, f"{prefix}bias_{index}": bias}
    arrays = {
        name: np.ascontiguousarray(a, np.float32) for name, a in arrays.items() if a is not None
    }
    _require_finite(arrays, policy_file(path))
    metadata = {
        **provenance,
        "format": str(POLICY_FORMAT),
        "squash": fields["squash"],
        "activation": fields["activation"],
        "channels": json.dumps(fields["channels"].record()),
        "derived": json.dumps(fields["derived"]),
        "doubts": json.dumps(fields["doubts"]),
    }
    metadata |= {name: fields[name] for name in _OF_THE_CORRECTION if fields[name]}
    if chunking := fields["chunking"]:
        metadata["chunking"] = json.dumps(asdict(chunking))
    write_atomically(policy_file(path), save(arrays, metadata))


def read(run_folder: str | PathLike[str]) -> dict[str, Any]:
    """Return the fields of the `Policy` in a run's folder or in a policy file."""
    path = policy_file(run_folder)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require_known_format(version := int(metadata["format"]), POLICY_FORMAT, path)
            arrays = file.get_tensors()
        _require_finite(arrays, path)
        metadata, arrays = _upgraded(metadata, arrays)
        coverage = None
        if "points" in arrays:
            coverage = Coverage(
                points=arrays["points"],
                radius=arrays["radius"],
                mean=arrays["coverage_mean"],
                std=arrays["coverage_std"],
            )
        chunks = json.loads(metadata.get("chunking", "null"))
        parts = {part: own for part in _PARTS if (own := arrays_under(part, arrays))}
        return {
            **{name: arrays[name] for name in _SCALERS},
            **{part: from_named_arrays(_PARTS[part], own) for part, own in parts.items()},
            "channels": Channels.from_record(json.loads(metadata["channels"])),
            "layers": _layers(arrays, ""),
            "derived": json.loads(metadata["derived"]),
            "squash": metadata["squash"],
            "activation": metadata["activation"],
            "reach": arrays.get("reach"),
            "correction": _layers(arrays, "correction_") or None,
            **{name: metadata[name] for name in _OF_THE_CORRECTION if name in metadata},
            "chunking": chunks and Chunking(chunks["steps"], tuple(chunks["anchors"])),
            "coverage": coverage,
            "usual_readings": arrays["usual_readings"],
            "holds_logged_rows": version == 2,
            "doubts": tuple(json.loads(metadata["doubts"])),
        }
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise LeaseError(
            f"Cannot read a policy from {path} ({error}). Pass the run folder that an agent "
            f"printed; it holds {POLICY_FILE}."
        ) from error


def _upgraded(metadata: dict[str, str], arrays: Arrays) -> tuple[dict[str, str], Arrays]:
    """Convert formats 1 and 2, whose networks took the raw readings.

    Format 2 stored only the channels' names. Format 1 had no names, and was always a ReLU network.
    """
    if "channels" not in metadata:
        readings = json.loads(metadata.get("observation_names", "[]"))
        actions = json.loads(metadata.get("action_names", "[]"))
        channels = Channels.named(
            readings or numbered("observation", len(arrays["observation_mean"])),
            actions or numbered("action", len(arrays["action_low"])),
        )
        channels = replace(channels, discrete=metadata["squash"] == "argmax")
        channels = channels.with_action_limits(arrays["action_low"], arrays["action_high"])
        metadata = metadata | {"channels": json.dumps(channels.record())}
    implied_arrays = {
        "coverage_mean": arrays["observation_mean"],
        "coverage_std": arrays["observation_std"],
        "usual_readings": arrays["observation_mean"],
    }
    implied = {"activation": "relu", "derived": "false", "doubts": "[]"}
    return implied | metadata, implied_arrays | arrays


def _require_finite(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise LeaseError(
                f"The policy for {path} holds NaN or infinity in {name}, so it cannot act. Train "
                "it again, with a lower learning rate."
            )


def _layers(arrays: Mapping[str, np.ndarray], prefix: str) -> Layers:
    depth = sum(name.startswith(f"{prefix}weight_") for name in arrays)
    return [(arrays[f"{prefix}weight_{i}"], arrays[f"{prefix}bias_{i}"]) for i in range(depth)]
