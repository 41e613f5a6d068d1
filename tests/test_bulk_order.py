"""Whose turn it is in a worker, and how wide a batch's window is, tested with values."""

from collections import Counter

import pytest

from decisiond.api.batch_window import Window
from decisiond_worker.engine.fair_queue import WeightedFairQueue
from decisiond_worker.protocol.messages import RequestPriority

BULK = RequestPriority(is_bulk=True)


def create_queue(priorities, num_tokens=10):
    """Each item is its namespace and its kind, and never ends."""
    queue = WeightedFairQueue(num_kv_slots=1000, max_num_seqs=64)
    for request_id, (item, priority) in enumerate(priorities.items()):
        queue.add(item[0], priority, item, request_id, num_tokens)
    return queue


def run_batches(queue, batches, tokens=lambda item: 100):
    first_items = []
    for _ in range(batches):
        first_items.append(item := queue.select_items(256)[0])
        queue.charge({item[0]: tokens(item)})
    return first_items


@pytest.mark.parametrize("namespace", "ab")
def test_an_interactive_request_has_the_very_next_batch_to_itself(namespace):
    queue = create_queue({("a", "bulk"): RequestPriority(weight=100, is_bulk=True)})
    run_batches(queue, 20)
    queue.add(namespace, RequestPriority(), "interactive", request_id=9, num_tokens=10)
    assert queue.select_items(256) == ["interactive"]


def test_bulk_work_keeps_a_ninth_of_the_tokens_and_weights_hold_within_each_kind():
    priorities = {
        ("a", "now"): RequestPriority(3),
        ("b", "now"): RequestPriority(1),
        ("a", "bulk"): RequestPriority(3, is_bulk=True),
    }
    turns = Counter(
        run_batches(create_queue(priorities | {("b", "bulk"): BULK, ("c", "shadow"): RequestPriority(0)}), 3600)
    )
    expected = {("a", "now"): 2400, ("b", "now"): 800, ("a", "bulk"): 300, ("b", "bulk"): 100}
    assert turns == pytest.approx(expected, abs=4)


def test_long_bulk_batches_come_round_less_often():
    queue = create_queue({("a", "now"): RequestPriority(), ("a", "bulk"): BULK})
    turns = Counter(run_batches(queue, 810, lambda item: 100 if item[1] == "bulk" else 10))
    assert turns["a", "bulk"] == 10


def test_bulk_work_does_not_evict_a_long_prompt_that_is_half_done():
    assert set(
        run_batches(create_queue({("a", "now"): RequestPriority(), ("a", "bulk"): BULK}, num_tokens=600), 50)
    ) == {("a", "now")}


def room(window, text_bytes=10):
    while window.has_room:
        window.enter(text_bytes)
    width = window.states
    while window.states:
        window.leave(text_bytes)
    return width


def test_the_window_widens_with_quick_answers_and_narrows_with_slow_or_long_ones():
    window = Window()
    for _ in range(100):
        window.note_answer(0.1)
    assert (room(window), room(window, 10**6)) == (64, 2)
    for _ in range(100):
        window.note_answer(30)
    assert room(window) == 2
