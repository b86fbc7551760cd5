import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from recipe_components.kernels import kernels
from recipe_components.models import page_pool
from recipe_components.models.heap import treat_freed_memory, trim_heap
from recipe_engine import Callback
from tests.helpers import about_the_cpu, assert_identical, require_program

pytestmark = [about_the_cpu, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the pool")]
MIB = 2**20


@pytest.fixture
def library():
    require_program(page_pool.COMPILER)
    return page_pool.built_pool()


@pytest.fixture
def pool(library):
    treat_freed_memory("return")
    with page_pool.pages_reused(library):
        yield
    treat_freed_memory("usual")


def filled(nbytes, value=1):
    return torch.full([nbytes], value, dtype=torch.uint8)


def resident():
    return psutil.Process().memory_info().rss


def faulted_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def test_tensors_of_other_sizes_take_over_freed_pages_and_the_peak_stays(pool):
    before = resident()
    held = [filled(4 * MIB) for _ in range(24)]
    faulted = faulted_bytes()
    for count in (1, 7, 3, 48, 2):
        held.clear()
        held += [filled(96 * MIB // count) for _ in range(count)]
        assert resident() - before < 100 * MIB
    assert faulted_bytes() - faulted < 4 * MIB


def test_spare_pages_go_back_when_the_heap_is_trimmed_and_when_the_pool_is_left(library):
    trim_heap()
    before = resident()
    with page_pool.pages_reused(library):
        filled(64 * MIB)
        assert resident() - before > 60 * MIB
        trim_heap()
        assert resident() - before < 4 * MIB
        outliving, _ = filled(32 * MIB, 5), filled(64 * MIB).numel()
    assert resident() - before < 36 * MIB and outliving.min() == 5
    del outliving
    assert resident() - before < 4 * MIB


def test_no_two_tensors_ever_share_a_byte_in_any_thread(pool):
    def churn(seed):
        chance, held = random.Random(seed), []
        for turn in range(600):
            held.append((filled(round(2 ** chance.uniform(15, 22)), turn % 251), turn % 251))
            if chance.random() < 0.1:
                size = len(held[-1][0])
                held[-1][0].resize_(2 * size)[size:] = turn % 251
            while len(held) > chance.randrange(30):
                tensor, value = held.pop(chance.randrange(len(held)))
                assert tensor.aminmax() == (value, value)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


def test_a_forked_worker_has_pages_of_its_own(pool):
    ours, _ = filled(MIB, 3), filled(8 * MIB).numel()
    loader = torch.utils.data.DataLoader(
        [4, 5], num_workers=1, multiprocessing_context="fork", collate_fn=lambda batch: filled(2 * MIB, batch[0])
    )
    spare = filled(8 * MIB, 9)
    assert [own.unique().tolist() for own in (*loader, ours, spare)] == [[4], [5], [3], [9]]


def test_a_lack_of_memory_is_torchs_usual_error(pool):
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    filled(16 * MIB)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 64 * MIB, usual[1]))
    try:
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
            filled(2**30)
        assert filled(32 * MIB).all()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)


class NotePool(Callback):
    """malloc puts a header in front of each tensor, and the pool does not."""

    def after_step(self, run):
        tensors = [filled(MIB) for _ in range(4)]
        run.has_pool = not any(own.data_ptr() % resource.getpagesize() for own in tensors)


def test_a_run_has_the_pool_even_under_a_budget_and_no_bit_changes(train, library, monkeypatch):
    monkeypatch.setattr(kernels, "FEWEST_WEIGHTS_TO_POOL", 1)
    note = {"callbacks__note": {"_target_": NotePool}}
    pooled, plain = train(swap__memory="64GiB", **note), train(kernels__keep_freed_memory=False, **note)
    assert pooled.run.has_pool and not plain.run.has_pool
    assert_identical(pooled.gradients, plain.gradients)


def test_a_compiler_that_fails_costs_only_a_warning(train, monkeypatch, tmp_path, caplog):
    (tmp_path / "old").write_text("#!/bin/sh\necho 'unknown option -std=c++20' >&2; exit 1\n")
    (tmp_path / "old").chmod(0o755)
    monkeypatch.setattr(page_pool, "COMPILER", str(tmp_path / "old"))
    monkeypatch.setattr(kernels, "FEWEST_WEIGHTS_TO_POOL", 1)
    monkeypatch.setattr(kernels, "built_pool", page_pool.built_pool.__wrapped__)
    assert len(train(step_scheduler__max_steps=1).gradients) == 1
    assert "The page pool cannot be built (unknown option -std=c++20)" in caplog.text
