"""What torchrun tells each process that it starts. Without it, they describe a job of one."""

import os


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if rank_count() > 1 else 0


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank())) if rank_count() > 1 else 0


def local_rank_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", rank_count()))


def node() -> int:
    return int(os.environ.get("GROUP_RANK", "0"))
