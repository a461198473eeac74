import numpy as np
import pytest

from embedserve import Incomplete
from loadtests.durability.victim import wait_until
from tests.support.checks import Scrape, refused

pytestmark = pytest.mark.routes("embedded", "direct", "gateway")

KEYS = np.arange(8)


def rows(value):
    return np.full((8, 1), value, np.float32)


def members(table, world_size=2, **options):
    return [table.writer(group="job", rank=r, world_size=world_size, **options) for r in range(2)]


@pytest.mark.parametrize(("deterministic", "expected"), [(True, 6), (False, 2)])
def test_the_toggle_alone_chooses_rank_order_over_arrival(new_table, deterministic, expected):
    table = new_table(1, deterministic=deterministic)
    first, second = members(table)
    second.reduce(KEYS, rows(3), "mul")
    if not deterministic:
        second.flush()
    first.set(KEYS, rows(2))
    for member in (first, second):
        member.close()
    assert (table.get(KEYS) == expected).all()
    assert table.groups() == []


def test_a_missing_member_is_named_never_skipped_and_blocks_nothing_else(new_table):
    table, other = new_table(1, deterministic=True), new_table(1, deterministic=True)
    present, absent = members(table)
    present.add(KEYS, rows(1))
    wait_until(lambda: table.groups()[0].missing, "the step waits")
    with refused("DEADLINE_EXCEEDED", "step 0 of rank 1") as caught:
        present.flush(timeout_s=0.3)
    assert isinstance(caught.value, Incomplete)
    assert table.count() == 0
    other.add(KEYS, rows(1))
    assert (other.get(KEYS) == 1).all()
    absent.add([], [])
    caught.value.retry()
    assert (table.get(KEYS) == 1).all()


@pytest.mark.filterwarnings("ignore:.*steps 10 to 10 were applied")
def test_only_a_clean_close_leaves_and_a_rejoin_repeats_nothing(new_table):
    table = new_table(1, deterministic=True)
    steady, flaky = members(table, start_step=10)
    with pytest.raises(KeyError), flaky:
        for member in (steady, flaky):
            member.add(KEYS, rows(1))
        flaky.flush()
        raise KeyError
    steady.add(KEYS, rows(1))
    wait_until(lambda: table.groups()[0].missing, "the step waits")
    with refused("DEADLINE_EXCEEDED", "step 11 of rank 1"):
        steady.flush(timeout_s=0.3)
    with refused("FAILED_PRECONDITION", "awaits this rank's step 11"):
        table.writer(group="job", rank=1, world_size=2, start_step=12)
    with table.writer(group="job", rank=1, world_size=2, start_step=10) as rejoined:
        rejoined.add(KEYS, rows(100))
        rejoined.add(KEYS, rows(1))
    steady.add(KEYS, rows(1))
    steady.close()
    assert (table.get(KEYS) == 5).all()


def test_a_step_too_large_for_one_message(new_table):
    table = new_table(4096, deterministic=True)
    keys, values = np.arange(300), np.full((300, 4096), 2, np.float32)
    first, second = members(table)
    second.reduce(keys, values + 1, "mul")
    first.set(keys, values)
    for member in (first, second):
        member.close()
    assert (table.get(keys) == 6).all()


def test_an_open_group_fixes_the_mode_until_it_is_dropped(new_table):
    table = new_table(1, deterministic=True)
    stranded = table.writer(group="job", rank=0, world_size=2)
    stranded.add(KEYS, rows(1))
    with refused("FAILED_PRECONDITION", "world_size 2, not 3"):
        table.writer(group="job", rank=1, world_size=3)
    with refused("FAILED_PRECONDITION", "while group 'job' is open"):
        table.alter(deterministic=False)
    table.drop_group("job")
    with refused("FAILED_PRECONDITION", "group"):
        stranded.flush()
    assert not table.alter(deterministic=False).deterministic
    assert table.count() == 0


def test_a_name_can_be_used_again_once_its_group_has_closed(new_table):
    table = new_table(1, deterministic=True)
    for _ in range(2):
        both = members(table)
        for member in both:
            member.add(KEYS, rows(1))
        for member in both:
            member.close()
    assert (table.get(KEYS) == 4).all()


def test_a_second_writer_of_a_rank_shuts_the_first_out(new_table):
    table = new_table(1)
    first, second = (table.writer(group="job", rank=0, world_size=1) for _ in range(2))
    with refused("FAILED_PRECONDITION", "another writer has taken this rank"):
        first.add(KEYS, rows(1))
        first.flush()
    with second:
        second.add(KEYS, rows(2))
    assert (table.get(KEYS) == 2).all()


@pytest.mark.routes("direct")
def test_a_rerun_from_an_earlier_step_is_warned_once_of_the_steps_that_are_dropped(
    server, new_table
):
    tables = new_table(1), new_table(1)

    def run(steps):
        for table in tables:
            writer = table.writer(group="run-7", rank=0, world_size=1, start_step=steps[0])
            for _ in steps:
                writer.add(KEYS, rows(1))
            writer.flush()  # and it dies

    run(range(20))
    with pytest.warns(RuntimeWarning, match="steps 10 to 19 were applied") as warned:
        run(range(10, 25))
    assert len(warned) == 1
    assert (tables[1].get(KEYS) == 25).all()
    assert Scrape(server).total("steps_repeated_total", table=tables[1].name, shard="0") == 10
