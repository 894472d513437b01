"""What Dask's scheduler spends on a fit's passes: `python -m benchmarks.scheduler`."""

import asyncio
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
import dask
from distributed import Client, Scheduler, Worker

from fastglm.engine.executor import Engine, TaskInput

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
MESSAGE = bytes(27_000)  # the size of the design and coefficients of `insurance`
# Workers that share a few cores must not fill them by watching themselves.
QUIET_WORKER = {
    "distributed.admin.tick.interval": "5s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.worker.profile.enabled": False,
}
IDLE_SECONDS = 2


@click.command(context_settings={"show_default": True})
@click.option("--workers", type=click.IntRange(1), default=32)
@click.option("--threads", type=click.IntRange(1), default=8, help="Of each worker.")
@click.option("--chunks", type=click.IntRange(1), default=5, help="For each thread.")
@click.option("--passes", type=click.IntRange(1), default=5, help="Over kept rows.")
def main(workers: int, threads: int, chunks: int, passes: int) -> None:
    """Run a fit's graphs, with no arithmetic, on worker processes on this machine.

    The scheduler has a process of its own, so its processor time is what it would need
    on any cluster of this shape. That includes the workers' heartbeats, whose cost is
    also shown alone. Elapsed times include the workers' turns on the same cores.
    """
    inputs = [TaskInput(at, 1) for at in range(workers * threads * chunks)]
    with _cluster(workers, threads) as client, Engine(progress=False) as engine:
        click.echo(f"{workers} workers of {threads} threads, {len(inputs):,} chunks")
        click.echo(
            f"{'':<22}{'tasks':>8}{'scheduler':>12}{'driver':>10}{'elapsed':>10}"
        )
        kept: list[TaskInput] = []

        def first_read() -> None:
            _, values = engine.hold(partial(_read, MESSAGE), inputs, sum)
            kept.extend(TaskInput(value, 1) for value in values)

        def one_pass(over: list[TaskInput]) -> None:
            total = engine.reduce(partial(_count, MESSAGE), over, sum, any_order=True)
            assert total == len(inputs)

        for name, job, repeats in [
            ("first read", first_read, 1),
            ("pass over kept rows", partial(one_pass, kept), passes),
            ("pass that decodes", partial(one_pass, inputs), 1),
            ("idle", partial(time.sleep, IDLE_SECONDS), 1),
        ]:
            runs = [_costs(client, job) for _ in range(repeats)]
            tasks, scheduler, driver, elapsed = map(statistics.median, zip(*runs))
            click.echo(
                f"{name:<22}{tasks:>8,.0f}{scheduler:>10.3f} s{driver:>8.3f} s{elapsed:>8.3f} s"
            )


def _read(message: bytes, chunk: int) -> tuple[int, int]:
    return chunk, 1


def _count(message: bytes, chunk: int) -> int:
    return 1


def _costs(client: Client, job: Callable[[], None]) -> list[float]:
    """A job's tasks, the scheduler's and the driver's processor time, and elapsed time."""

    def counters() -> list[float]:
        tasks, seconds = client.run_on_scheduler(
            lambda dask_scheduler: (dask_scheduler.n_tasks, time.process_time())
        )
        return [tasks, seconds, time.process_time(), time.perf_counter()]

    before = counters()
    job()
    return [end - start for start, end in zip(before, counters())]


@contextmanager
def _cluster(workers: int, threads: int) -> Iterator[Client]:
    scratch = tempfile.TemporaryDirectory()  # killed processes leave their folders
    os.environ["DASK_TEMPORARY_DIRECTORY"] = scratch.name
    # Forks of one server start at once, and share its imports' memory.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distributed", "fastglm.engine.executor"])
    addresses = context.Queue()
    processes = [context.Process(target=_run_scheduler, args=[addresses], daemon=True)]
    processes[0].start()
    try:
        address = addresses.get(timeout=60)
        for _ in range(workers):
            worker = context.Process(
                target=_run_worker, args=[address, threads], daemon=True
            )
            worker.start()
            processes.append(worker)
        with Client(address) as client:
            client.wait_for_workers(workers, timeout=600)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.join()
        scratch.cleanup()


def _run_scheduler(addresses: Any) -> None:
    _serve(partial(Scheduler, port=0, **LOOPBACK), addresses.put)


def _run_worker(address: str, threads: int) -> None:
    dask.config.set(QUIET_WORKER)
    _serve(partial(Worker, address, nthreads=threads, memory_limit=0, **LOOPBACK), str)


def _serve(make: Callable[[], Any], announce: Callable[[str], object]) -> None:
    async def serve() -> None:
        async with make() as server:
            announce(server.address)
            await server.finished()

    logging.disable(logging.WARNING)
    asyncio.run(serve())


if __name__ == "__main__":
    main()
