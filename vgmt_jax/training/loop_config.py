"""When the training loop validates, logs, saves and stops."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """The step counts and intervals of one stage.

    Attributes:
        num_steps: The length of the learning-rate schedule.
        validate_every: The number of steps between validations.
        patience: Stops after this many consecutive validations without improvement; 0 never does.
        max_steps: Stops at this step without changing the schedule; 0 is no limit.
        log_every: The number of steps over which the logged metrics are averaged.
        checkpoint_seconds: The maximum time between checkpoints.
        profile_steps: The number of steps to trace with JAX's profiler.
    """

    num_steps: int
    validate_every: int
    patience: int = 0
    max_steps: int = 0
    log_every: int = 50
    checkpoint_seconds: float = 300
    profile_steps: int = 0

    @property
    def last_step(self) -> int:
        return min(self.num_steps, self.max_steps or self.num_steps)

    def is_validation_step(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.num_steps
