"""What a log may commit, and in what order tasks may start."""

from hypothesis import given
from hypothesis import strategies as st

from brokerlab import Retry
from brokerlab.consumers.core.offsets import OffsetTracker

logs = st.lists(st.integers(0, 80), unique=True, min_size=1).map(sorted)


@given(logs, st.data())
def test_across_owners_the_position_never_passes_an_open_event_and_none_repeats(log, data):
    done, stored = set(), (0, "")
    for _ in range(4):
        progress = OffsetTracker(*stored)
        unread = [offset for offset in log if offset >= stored[0]]
        read = unread[: data.draw(st.integers(0, len(unread)))]
        given_out = [offset for offset in read if progress.deliver(offset)]
        assert given_out == [offset for offset in read if offset not in done]
        for offset in given_out:
            if data.draw(st.booleans()):
                progress.settle([offset])
                done.add(offset)
        stored = progress.checkpoint()
        assert all(offset in done for offset in log if offset < stored[0])
        assert stored[0] not in done


def test_an_owed_event_that_retention_removed_does_not_hold_the_position():
    first = OffsetTracker(0)
    for offset in range(3):
        first.deliver(offset)
    first.settle([1, 2])
    second = OffsetTracker(*first.checkpoint())
    assert not second.deliver(2)
    assert second.checkpoint() == (3, "")


def test_owed_events_that_retention_removed_leave_room_for_those_that_follow():
    first, offset = OffsetTracker(0, None, 200), 0
    while first.room_for([offset]):
        first.deliver(offset)
        first.settle([offset] if offset % 15 else [])
        offset += 1
    assert OffsetTracker(*first.checkpoint(), 200).room_for([300_000, 300_001]) == 2


def test_a_note_is_ignored_after_the_log_is_cut_back_or_the_position_moved():
    first = OffsetTracker(5)
    first.deliver(5), first.deliver(6), first.settle([6])
    position, note = first.checkpoint()
    cut = OffsetTracker(position, note)
    assert all(cut.deliver(offset) for offset in range(7))
    assert OffsetTracker(6, note).deliver(6)
    assert OffsetTracker(5, "brokerlab/1:garbage").deliver(6)


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=5), max_size=6), st.data())
def test_delivering_a_run_at_once_is_the_same_as_one_by_one(runs, data):
    earlier = OffsetTracker(0)
    earlier.deliver_all([0, 1, 2, 3, 4])
    earlier.settle(data.draw(st.sets(st.integers(0, 4))))
    quick, slow = OffsetTracker(*earlier.checkpoint()), OffsetTracker(*earlier.checkpoint())
    for run in runs:
        offsets = list(range(run[0], run[0] + len(run))) if data.draw(st.booleans()) else run
        fresh = [True] * len(offsets) if quick.deliver_all(offsets) else [quick.deliver(each) for each in offsets]
        assert fresh == [slow.deliver(each) for each in offsets]
        assert quick.checkpoint() == slow.checkpoint()


def test_back_off_is_fixed_or_grows_to_its_ceiling_with_jitter():
    assert [Retry(delay=1, max_delay=5, jitter=0).wait_after(n) for n in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]
    waits = {Retry(delay=1, factor=1, jitter=0.5).wait_after(n) for n in range(1, 50)}
    assert len(waits) > 1
    assert all(0.5 <= wait <= 1 for wait in waits)
