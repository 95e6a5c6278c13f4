"""The velocity form with integral action, which makes any control law offset-free and bumpless."""

from collections.abc import Callable
from dataclasses import dataclass

from lease_envs.base.arrays import Array, namespace

CARRIED = 0.8
"""The share of a move that a limit cut off which is tried again at the next step. The rest is
forgotten, which is anti-windup by back-calculation."""


@dataclass(frozen=True, eq=False)
class IntegralAction:
    """Moves each actuator from where it is, by the change in a policy's output plus an integral.

    At rest the output no longer changes, so the actuators rest only if every error is 0.

    Attributes:
        gains: [F, A]: each action's move for each of the policy's features. Only the set point
            errors have any.
        start: [F + 1, A]: weights on those features, and a constant. They give an episode's first
            action if nothing says where the actuators are.
        bounds: [2, O]: the policy sees its observation clipped to these. They keep a set point
            within what `--keep` allows its reading.
    """

    gains: Array
    start: Array
    bounds: Array

    @property
    def queue_size(self) -> int:
        """A flag, and the last outputs."""
        return 1 + self.gains.shape[1]

    def follow(
        self,
        outputs: Array,
        queue: Array,
        features: Array,
        last: Array,
        is_known: Array,
        limit: Callable[[Array], Array],
    ) -> tuple[Array, Array]:
        """Take one step, on arrays or on tensors.

        Args:
            outputs: [N, A]: the control law's outputs. Only their changes matter.
            queue: [N, 1 + A]: zeros at first, and then what the last step returned.
            features: [N, F]: the policy's features, before they are standardised.
            last: [N, A]: the actions that were applied at the last step.
            is_known: [N, 1]: where `last` is known.
            limit: Brings actions within their limits.

        Returns:
            The actions [N, A], and the next queue.
        """
        xp = namespace(outputs)
        flag = queue[:, :1]
        moved = last + outputs - xp.where(flag > 0.5, queue[:, 1:], outputs) + features @ self.gains
        wanted = xp.where(is_known, moved, features @ self.start[:-1] + self.start[-1])
        actions = limit(wanted)
        return actions, xp.concatenate([flag * 0 + 1, outputs - CARRIED * (wanted - actions)], 1)
