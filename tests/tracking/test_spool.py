import os

import pytest

from rlops.errors import ConfigError
from rlops.tracking.spool import DeliveryProgress, Spool, SpoolWriter


@pytest.fixture
def spool(folder):
    folder.spool.mkdir()
    return Spool(folder)


def numbers(spool):
    return [event["n"] for event, _, _ in spool.events(DeliveryProgress())]


def test_a_torn_line_costs_only_itself(spool):
    SpoolWriter(spool).append({"n": 1})
    with spool.segment(1).open("ab") as file:
        file.write(b'\0\0\0\n{"format_version": 1, "n": 2}\n{"format_ver')
    SpoolWriter(spool).append({"n": 3})
    assert numbers(spool) == [1, 2, 3]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_events_wait_out_a_full_disk(spool):
    writer = SpoolWriter(spool)
    spool.segment(1).symlink_to("/dev/full")
    writer.append({"n": 1})
    assert writer.is_behind
    spool.segment(1).unlink()
    writer.append({"n": 2})
    assert numbers(spool) == [1, 2]
    assert not writer.is_behind


def test_a_newer_format_is_refused(spool):
    spool.segment(1).write_text('{"format_version": 2}\n')
    with pytest.raises(ConfigError, match="Upgrade rlops"):
        numbers(spool)
