"""What the hook costs each rank, by the size of the job.

    python -m benchmarks.hook_cost [RANKS...]

The sampler and the flight recorder are real. Three gloo groups of one process are told that they hold RANKS
ranks, so that a dump is as long as that job's, and are shown to the hook as NCCL groups of that size.
Samples are taken on a clock that costs nothing. Exits 1 if a large job's cost more than a small one's.
"""

import subprocess
import sys
import threading
import time

SAMPLES_PER_SECOND = 4
SECONDS = 150  # of training, and then of a hang
GROUPS = 3


class Group:
    def __init__(self, name, ranks):
        import torch
        import torch.distributed as dist

        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options.global_ranks_in_group, options.group_name = list(range(ranks)), name
        self.real = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
        self.real.allreduce([torch.ones(1)]).wait()
        self.group_name, self._ranks, self.steps = name, ranks, 0

    def size(self):
        return self._ranks

    def _get_backend_name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.real._get_sequence_number_for_group() + self.steps


def measure(ranks):
    """Milliseconds of CPU for each second of training and of a hang, and for one dump; and its bytes."""
    import torch
    import torch.distributed as dist

    from campaign.node.hook import sitecustomize

    native = torch._C._distributed_c10d
    native._dump_nccl_trace_json = dump = native._dump_fr_trace_json
    groups = [Group(str(number), ranks) for number in range(GROUPS)]
    dist.distributed_c10d._world.pg_map.update(dict.fromkeys(groups, ("nccl", None)))
    sampler, found = sitecustomize._Sampler(), []

    def sample():
        for began, is_training in ((0, True), (SECONDS, False)):
            start = time.thread_time()
            for number in range(SECONDS * SAMPLES_PER_SECOND):
                groups[0].steps += is_training
                sampler.sample(began + number / SAMPLES_PER_SECOND)
            found.append(1000 * (time.thread_time() - start) / SECONDS)
        start = time.thread_time()
        size = len(dump(False, False))
        found.extend([1000 * (time.thread_time() - start), size])

    thread = threading.Thread(target=sample)
    thread.start()
    thread.join()
    print(*found)


def main(sizes):
    training = []
    print("  ranks  training ms/s  hung ms/s  one dump ms  dump bytes")
    for ranks in sizes or (8, 256, 6144, 100_000):
        code = f"from benchmarks.hook_cost import measure; measure({int(ranks)})"
        done = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True)
        busy, hung, dump, size = map(float, done.stdout.split())
        training.append(busy)
        print(f"{ranks:>7}  {busy:13.2f}  {hung:9.2f}  {dump:11.2f}  {size:10.0f}", flush=True)
    return training[-1] > 1.5 * training[0]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
