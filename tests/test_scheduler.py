"""The queue, placement and the rules of a worker's life, tested with values."""

import json
import random

import pytest

from decisiond.backends.base import Terms
from decisiond.backends.pool.lifecycle import TICK_S, Loss, State, Watchdog, is_to_blame, restart_delay_s
from decisiond.backends.pool.placement import Candidate, split
from decisiond.backends.pool.queue import WorkQueue
from decisiond.backends.pool.scheduler import Scheduler
from decisiond.backends.pool.tickets import Ticket
from decisiond.config.schema import QueueConfig
from decisiond.decisions import DecisionRequest
from decisiond.questions import Noul
from decisiond_worker.protocol.types import ModelInfo
from tests.workloads import prose

QUESTION = Noul(type="noul", instructions="Is it late?").to_question()


def ticket(state, questions=1, joint=False, tenant="t", **terms):
    request = DecisionRequest("", tenant, json.dumps(state).encode(), ("q",) * questions, (QUESTION,) * questions)
    return Ticket.estimate(
        request, Terms(**terms), ModelInfo("", "", "", 32768, 255, 10, shares_state=True, joint_questions=joint)
    )


def scheduler_with(workers, **bounds):
    scheduler = Scheduler(WorkQueue(QueueConfig(**bounds)))
    for worker in range(workers):
        start_worker(scheduler, worker)
    return scheduler


def start_worker(scheduler, worker):
    scheduler.add_worker(worker, batch_tokens=256, cache_tokens=16384)
    scheduler.mark_ready(worker)


def answer_at_once(scheduler, request):
    assert scheduler.queue.admit(request)
    workers = [part.worker for part in scheduler.dispatch()]
    for worker, job in scheduler.withdraw(request):
        scheduler.finish(worker, job)
    return workers


@pytest.mark.parametrize("seed", range(60))
def test_bounds_hold_and_every_question_is_answered_once_through_crashes_and_hang_ups(seed):
    rng = random.Random(seed)
    workers = rng.randint(1, 4)
    scheduler = scheduler_with(workers, max_requests=12, max_tokens=3000, max_bytes=9000)
    queue, starts = scheduler.queue, [prose(rng, sentences) for sentences in (0, 1, 10, 30)]
    unanswered, running = {}, {worker: [] for worker in range(workers)}

    def withdraw(request):
        cancelled = scheduler.withdraw(request)
        assert len(cancelled) == sum(part.ticket is request for parts in running.values() for part in parts)
        for worker, job in cancelled:
            scheduler.finish(worker, job)
        for parts in running.values():
            parts[:] = [part for part in parts if part.ticket is not request]
        del unanswered[request]

    for step in range(2000):
        event = rng.choices(["arrive", "finish", "leave", "crash"], [8, 8, 1, 1])[0] if step < 300 else "finish"
        worker = rng.randrange(workers)
        if event == "arrive":
            request = ticket(
                rng.choice(starts) + prose(rng, rng.randrange(4)), rng.choice([1, 3, 40]), is_bulk=seed % 2
            )
            if queue.admit(request):
                unanswered[request] = set(range(len(request.question_tokens)))
        elif event == "finish" and running[worker]:
            part = running[worker].pop(0)
            assert scheduler.finish(worker, part.job) is part
            assert unanswered[part.ticket] >= set(part.questions)
            unanswered[part.ticket] -= set(part.questions)
            if not unanswered[part.ticket]:
                withdraw(part.ticket)
        elif event == "leave" and unanswered:
            withdraw(rng.choice(list(unanswered)))
        elif event == "crash":
            for part in reversed(scheduler.remove_worker(worker)):
                part.workers_lost += 1
                queue.put_first(part)
            running[worker] = []
            start_worker(scheduler, worker)
        for part in scheduler.dispatch():
            running[part.worker].append(part)

        assert (queue.tokens, queue.bytes) == (sum(t.tokens for t in unanswered), sum(t.size for t in unanswered))
        assert len(unanswered) <= 12 and queue.tokens <= 3000 and queue.bytes <= 9000
        assert all(len(parts) == 1 for parts in running.values() if any(part.runs_alone for part in parts))
        assert not queue or any(running.values())
    assert not unanswered and not queue


@pytest.mark.parametrize("seed", range(40))
def test_a_split_covers_every_question_once_and_in_order(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([20, 30, 900]) for _ in range(rng.randint(1, 70))]
    chosen, *idle = (Candidate(worker, 0, rng.choice([0, 10, 500]), 0, 0) for worker in range(5))
    shares = split(sizes, chosen, idle)
    assert [index for _, share in shares for index in share] == list(range(len(sizes)))
    finish = max(each.cold_tokens + sum(sizes[index] for index in share) for each, share in shares)
    assert finish <= chosen.cold_tokens + sum(sizes)


def test_a_request_is_split_only_over_idle_workers_and_never_for_a_joint_family():
    scheduler = scheduler_with(3)
    assert len(answer_at_once(scheduler, ticket("short", 64))) == 3
    assert len(answer_at_once(scheduler, ticket("short", 64, joint=True))) == 1
    scheduler.queue.admit(ticket("keeps one worker busy"))
    scheduler.dispatch()
    assert len(answer_at_once(scheduler, ticket("short", 64))) == 2


def test_a_warm_worker_is_waited_for_until_recomputing_is_cheaper():
    rng = random.Random(0)
    scheduler, state = scheduler_with(2), prose(rng, 20)
    (warm,) = answer_at_once(scheduler, ticket(state))
    assert [answer_at_once(scheduler, ticket(state)) for _ in range(20)] == [[warm]] * 20
    scheduler.queue.admit(ticket(state + prose(rng, 200)))
    assert [part.worker for part in scheduler.dispatch()] == [warm]
    assert answer_at_once(scheduler, ticket(state)) == [1 - warm]


def test_conversations_that_take_turns_behind_one_preamble_spread_and_then_stay():
    rng = random.Random(0)
    scheduler, preamble = scheduler_with(2), prose(rng, 40)
    conversations = [[preamble, prose(rng, 14)] for _ in range(8)]
    homes = [answer_at_once(scheduler, ticket(turns)) for turns in conversations]
    assert 2 <= homes.count([0]) <= 6
    for _ in range(6):
        for turns in conversations:
            turns.append(prose(rng, 2))
        assert [answer_at_once(scheduler, ticket(turns)) for turns in conversations] == homes


def test_a_request_far_past_the_context_neither_fills_the_queue_nor_holds_the_worker():
    scheduler = scheduler_with(1, max_tokens=100_000)
    assert scheduler.queue.admit(ticket("x" * 4_000_000)) and scheduler.dispatch()
    assert answer_at_once(scheduler, ticket("hi")) == [0]


def test_one_tenant_can_neither_fill_the_queue_nor_hold_a_worker_against_another():
    scheduler, long = scheduler_with(1, max_requests=10), "x" * 4000
    assert [scheduler.queue.admit(ticket(f"{n}{long}", queue_share=0.5)) for n in range(11)] == [True] * 10 + [False]
    assert len(scheduler.dispatch()) == 2
    assert answer_at_once(scheduler, ticket("hi", tenant="other", queue_share=0.5)) == [0]
    assert [scheduler.queue.admit(ticket(long, tenant="other", queue_share=0.5)) for _ in range(6)] == [True] * 5 + [
        False
    ]


@pytest.mark.parametrize("tenant", ["t", "other"])
def test_bulk_work_can_neither_fill_the_queue_nor_hold_a_worker_against_an_interactive_request(tenant):
    scheduler, long = scheduler_with(1, max_requests=10), "x" * 4000
    assert [scheduler.queue.admit(ticket(f"{n}{long}", is_bulk=True)) for n in range(11)] == [True] * 10 + [False]
    assert len(scheduler.dispatch()) == 2
    assert scheduler.queue.tokens_ahead(ticket("hi", tenant=tenant)) == 0
    assert answer_at_once(scheduler, ticket("hi", tenant=tenant)) == [0]
    assert [scheduler.queue.admit(ticket(long, tenant=tenant)) for _ in range(11)] == [True] * 10 + [False]


def test_bulk_work_reaches_a_worker_that_interactive_requests_have_filled():
    scheduler = scheduler_with(1)
    assert all(scheduler.queue.admit(ticket(f"{n}{'x' * 4000}")) for n in range(10))
    assert len(scheduler.dispatch()) == 2
    assert answer_at_once(scheduler, ticket("hi", is_bulk=True)) == [0]


def test_restarts_back_off_from_at_once_to_a_ceiling():
    assert [restart_delay_s(losses) for losses in (1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 30]


def test_a_signal_from_outside_earns_a_request_one_more_try():
    assert [is_to_blame(lost, Loss.CRASHED) for lost in (1, 2)] == [False, True]
    assert [is_to_blame(lost, Loss.KILLED) for lost in (1, 2, 3)] == [False, False, True]


def test_a_worker_is_stuck_when_no_batch_ends_not_when_a_request_is_old():
    watchdog = Watchdog(stuck_after_s=10)

    def verdicts(seconds, batches):
        for _ in range(int(seconds / TICK_S)):
            watchdog.heard()
            if batches:
                watchdog.batch_ran()
            yield watchdog.tick(State.READY, oldest_job=1)

    assert not any(verdicts(100, batches=True))
    assert list(verdicts(11, batches=False))[-1][0] is Loss.STUCK
