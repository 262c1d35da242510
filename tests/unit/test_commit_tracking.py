"""What a log may commit, and in what order tasks may start."""

import math

from brokerlab.consumers.window import Window
from hypothesis import given
from hypothesis import strategies as st

from brokerlab import Retry
from brokerlab.consumers.contract import Delivery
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


def test_a_note_is_ignored_after_the_log_is_cut_back_or_the_position_moved():
    first = OffsetTracker(5)
    first.deliver(5), first.deliver(6), first.settle([6])
    position, note = first.checkpoint()
    cut = OffsetTracker(position, note)
    assert all(cut.deliver(offset) for offset in range(7))
    assert OffsetTracker(6, note).deliver(6)
    assert OffsetTracker(5, "brokerlab/1:garbage").deliver(6)


@given(
    st.lists(st.sampled_from([b"a", b"b", b"c", None]), min_size=1, max_size=30),
    st.integers(1, 5),
    st.booleans(),
    st.data(),
)
def test_the_window_keeps_each_key_in_order_and_apart(keys, most, mixed, data):
    window = Window(by_key=True, solo_from=2)
    returns = data.draw(st.lists(st.sampled_from([0, 0, 0, 2]), min_size=len(keys), max_size=len(keys)))
    window.add([Delivery(str(n), key, b"", returns=returns[n]) for n, key in enumerate(keys)])
    running, finished, failures = [], [], 5
    while not window.empty:
        blocked = window._solo or not window._ready or (running and window._strands[window._ready[0]][0].trouble)
        if not blocked and (not running or data.draw(st.booleans())):
            turn = window.take(most, mixed=mixed)
            others = [each for other in running for each in other]
            assert not {each.key for each in turn} & {each.key for each in others} - {None}
            assert len(turn + others) == 1 or not any(each.trouble for each in turn + others)
            running.append(turn)
        else:
            turn = running.pop(data.draw(st.integers(0, len(running) - 1)))
            done = data.draw(st.integers(0, len(turn))) if failures else len(turn)
            failures -= done < len(turn)
            finished += [int(each.id) for each in turn[:done]]
            window.end(turn, done)
    assert sorted(finished) == list(range(len(keys)))
    for key in (b"a", b"b", b"c"):
        assert [n for n in finished if keys[n] == key] == [n for n, each in enumerate(keys) if each == key]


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


def test_a_dropped_feed_starts_nothing_more():
    window = Window(by_key=True, solo_from=math.inf)
    window.add([Delivery("gone", b"k", b"", feed=1), Delivery("kept", b"k", b"", feed=2)])
    window.drop({1})
    assert [each.id for each in window.take(5)] == ["kept"]


def test_back_off_is_fixed_or_grows_to_its_ceiling_with_jitter():
    assert [Retry(delay=1, max_delay=5, jitter=0).wait_after(n) for n in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]
    waits = {Retry(delay=1, factor=1, jitter=0.5).wait_after(n) for n in range(1, 50)}
    assert len(waits) > 1
    assert all(0.5 <= wait <= 1 for wait in waits)


def test_after_two_orderly_restarts_only_the_front_of_a_feed_runs_alone():
    window = Window(by_key=False, solo_from=2)
    window.add([Delivery(str(n), None, b"", feed=1, returns=2) for n in range(100)])
    sizes = []
    while not window.empty:
        sizes.append(len(turn := window.take(100)))
        window.end(turn, len(turn))
    assert sizes == [1] * 16 + [84]
