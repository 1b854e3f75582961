"""What the store nodes of this process have done with their disks."""

import asyncio

import kvflow

from .waiting import eventually


def wait_until_written(nbytes):
    """A value that is evicted before the disk has taken it is lost."""

    def written():
        samples = (sample for family in kvflow.Metrics().collect() for sample in family.samples)
        return sum(sample.value for sample in samples if sample.labels.get("what") == "written")

    asyncio.run(eventually(lambda: written() >= nbytes))
