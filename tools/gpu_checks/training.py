"""Times the real loop of `vgmt train` against PyTorch, with and without CUDA graphs."""

import functools
import math
import time
import traceback
from collections.abc import Callable, Sequence

from tools.benchmark import probes
from tools.benchmark.stages import SizedStage
from tools.benchmark.timing import Timing
from tools.benchmark.training import prepare_workload, read_job
from tools.benchmark.training_job import WorkloadSpec
from tools.benchmark.worker import wait_for_turn
from tools.gpu_checks.session import Failure, Session

_LOG_INTERVAL = 50  # the default of `train.log_every`
_MIN_ROUND_SECONDS = 0.3


def prepare_training(
    session: Session, stage: SizedStage, version: probes.Version, flags: list[str]
) -> Callable[[], None]:
    """Compiles all implementations of `stage`. Returns the function that times them."""
    context, window = session.context, session.window_steps
    log_interval = math.gcd(_LOG_INTERVAL, window)
    marks = range(log_interval, log_interval + (context.round_count + 2) * window, window)
    probe = functools.partial(probes.install_loop_probe, marks=marks, is_empty=False)
    workdir = context.scratch / f"{stage.title}-{stage.size}"
    flags = [*flags, f"--workdir={workdir}", f"--config.train.log_every={log_interval}"]
    vgmt_worker = session.start_worker(
        f"train {stage}", probes.run_probe, version, probe, flags, time.time(), jax_on_device=True
    )
    spec = context.get_workload_spec(stage)
    summary = session.run_worker(f"job {stage}", prepare_workload, spec, jax_on_device=False)
    baseline_workers = {}
    for name in ["Eager"] if context.skip_compiled else ["Eager", "Compiled"]:
        baseline_workers[name] = summary
        if not isinstance(summary, Failure):
            arguments = spec, name == "Compiled", context.round_count
            baseline_workers[name] = session.start_worker(
                f"{name} {stage}", _time_baseline, *arguments, jax_on_device=False
            )
    for worker in (vgmt_worker, *baseline_workers.values()):
        if not isinstance(worker, Failure):
            worker.wait_until_ready(session.ready_deadline)

    def time_implementations() -> None:
        result = session.get_result(vgmt_worker)
        if not isinstance(result, Failure):
            epoch_seconds = [seconds * result.steps_per_epoch for seconds in result.wall_seconds]
            result = Timing(result.startup_seconds, epoch_seconds)
        timings = {"vgmt_jax": result}
        for name, worker in baseline_workers.items():
            result = session.get_result(worker)
            pair = (result, result) if isinstance(result, Failure) else result
            timings[name], timings[f"{name}, CUDA graphs"] = pair
        labels = {f"Training in {context.precision}, sentences/s": str(stage)}
        session.write_comparison(labels, timings, len(context.read_split("train")))

    return time_implementations


def _time_baseline(
    spec: WorkloadSpec, compiled: bool, round_count: int
) -> tuple[Timing, Timing | Failure]:
    """Returns the seconds of an epoch without CUDA graphs, and with them."""
    import torch

    from tools.benchmark.baseline.cuda_graphs import capture_steps
    from tools.benchmark.baseline.trainer import Trainer

    job = read_job(spec)
    trainer = Trainer(job, fused=True, compiled=compiled)
    batches = [trainer.convert_batch(batch) for batch in job.batches]

    def time_epoch(steps: Sequence[Callable[[], None]], min_seconds: float) -> float:
        start_time, step_count = time.perf_counter(), 0
        while not step_count or time.perf_counter() - start_time < min_seconds:
            for step in steps:
                step()
                step_count += 1
            trainer.synchronize()
        return job.steps_per_epoch * (time.perf_counter() - start_time) / step_count

    def time_rounds(steps: Sequence[Callable[[], None]]) -> Timing:
        warmup_seconds = time_epoch(steps, 0)
        rounds = [time_epoch(steps, _MIN_ROUND_SECONDS) for _ in range(round_count)]
        return Timing(warmup_seconds, rounds)

    steps = [functools.partial(trainer.train_step, batch) for batch in batches]
    time_epoch(steps, 0)  # compiles
    trainer.clear_gradients()
    torch.cuda.empty_cache()  # the other workers need the memory while this one waits
    wait_for_turn()
    timing = time_rounds(steps)
    try:
        return timing, time_rounds(capture_steps(trainer, batches))
    except Exception as error:  # a failed capture must not lose `timing`
        traceback.print_exc()
        return timing, Failure(str(error))
