"""Samples the disk's free space on a timer, writes the samples in batches, and loses none on a stop.

python examples/flushing_timer.py
"""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pool

log = logging.getLogger("sampler")
host = pool.Host("sampler")


@host.options("output")
@dataclass(frozen=True)
class Output:
    file: Path = Path("samples.txt")
    batch: int = 600


class Samples:
    def __init__(self, output: Output) -> None:
        self.output = output
        self.unwritten: list[int] = []

    def add(self, sample: int) -> None:
        self.unwritten.append(sample)
        if len(self.unwritten) >= self.output.batch:
            self.flush()

    def flush(self) -> None:
        with self.output.file.open("a") as file:
            file.writelines(f"{sample}\n" for sample in self.unwritten)
        self.unwritten.clear()


def open_samples(output: Output) -> Iterator[Samples]:
    samples = Samples(output)
    yield samples
    samples.flush()  # singletons are cleaned up after the last tick has ended


host.singleton(Samples, open_samples)


@host.every("100ms")
def sample(samples: Samples) -> None:
    free = shutil.disk_usage(".").free
    samples.add(free)
    log.debug("%d bytes are free", free, extra={"event": "disk.sampled"})


if __name__ == "__main__":
    host.run()
