"""Seeded /v1/systemone traffic. A workload is a list of lanes; a lane is one client's requests, in order."""

import base64
import random
from collections.abc import Callable
from typing import Any

from tests.pictures import blocks, saved

Request = dict[str, Any]
Lanes = list[list[Request]]

SUBJECTS = [
    "The customer",
    "Our supplier",
    "The courier",
    "A reviewer",
    "The account owner",
    "Support",
    "The night shift",
    "My manager",
]
VERBS = [
    "reported",
    "disputed",
    "cancelled",
    "approved",
    "questioned",
    "resent",
    "escalated",
    "ignored",
    "confirmed",
    "returned",
]
THINGS = [
    "the invoice",
    "a duplicate charge",
    "the replacement part",
    "an expired password",
    "the delivery window",
    "a broken export",
]
TAILS = [
    "on Monday",
    "after two reminders",
    "without any explanation",
    "before the renewal",
    "for the third time",
    "by phone",
]
TRAITS = [
    "urgent",
    "polite",
    "complete",
    "specific",
    "risky",
    "actionable",
    "consistent",
    "relevant",
    "resolved",
    "hostile",
    "confidential",
    "accurate",
]
TEAMS = {
    "billing": "charges, invoices and refunds",
    "shipping": "late, lost or damaged parcels",
    "technical": "errors and outages",
    "account": "sign-in and permissions",
    "sales": "quotes and upgrades",
    "legal": "contracts and privacy",
}


def prose(rng: random.Random, sentences: int) -> str:
    """About 14 tokens a sentence."""
    pick = rng.choice
    return " ".join(
        f"{pick(SUBJECTS)} {pick(VERBS)} {pick(THINGS)} {rng.randrange(1000)} {pick(TAILS)}." for _ in range(sentences)
    )


def questions(rng: random.Random, count: int) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for i in range(count):
        trait, thing = rng.choice(TRAITS), rng.choice(THINGS)
        if i % 4 == 1:
            criteria = dict(rng.sample(sorted(TEAMS.items()), rng.randint(3, 6)))
            made[f"q{i}"] = {"type": "choice", "instructions": f"Which team should own {thing}?", "criteria": criteria}
        elif i % 4 == 3:
            levels = [f"{degree} {trait}" for degree in ("not", "slightly", "fairly", "very")]
            made[f"q{i}"] = {
                "type": "score",
                "instructions": f"How {trait} is the note on {thing}?",
                "criteria": levels,
            }
        else:
            made[f"q{i}"] = {"type": "noul", "instructions": f"Is what is said about {thing} {trait}?"}
    return made


def single(rng: random.Random, scale: int) -> Lanes:
    """One client, one question about a short text never seen before."""
    asked = questions(rng, 1)
    return [[{"state": prose(rng, 3), "questions": asked} for _ in range(16 * scale)]]


def triage(rng: random.Random, scale: int) -> Lanes:
    """Eight clients, five questions about each new JSON ticket."""
    asked = questions(rng, 5)
    return [
        [
            {"state": {"id": rng.randrange(10**6), "body": prose(rng, rng.randint(3, 12))}, "questions": asked}
            for _ in range(scale)
        ]
        for _ in range(8)
    ]


def rubric(rng: random.Random, scale: int) -> Lanes:
    """Two clients, 24 questions about each new document of about 800 tokens."""
    asked = questions(rng, 24)
    return [[{"state": prose(rng, 56), "questions": asked} for _ in range(scale)] for _ in range(2)]


def agent(rng: random.Random, scale: int) -> Lanes:
    """Six conversations; each is asked three questions after every one of its six turns."""
    asked = questions(rng, 3)
    lanes: Lanes = []
    for _ in range(6):
        lane: list[Request] = []
        for _ in range(scale):
            turns = [{"role": "user", "content": prose(rng, 14)}]
            for turn in range(6):
                lane.append({"state": list(turns), "questions": asked})
                turns.append({"role": ("assistant", "user")[turn % 2], "content": prose(rng, 2)})
        lanes.append(lane)
    return lanes


def policy(rng: random.Random, scale: int) -> Lanes:
    """Four clients; each state is one of six policies of about 450 tokens, then a new short item."""
    asked, policies = questions(rng, 2), [prose(rng, 32) for _ in range(6)]
    return [
        [
            {"state": {"policy": rng.choice(policies), "item": prose(rng, 2)}, "questions": asked}
            for _ in range(9 * scale)
        ]
        for _ in range(4)
    ]


def photo(rng: random.Random, scale: int) -> Lanes:
    """Two clients, six questions about each new picture. It needs a model with a projector."""

    def data_url() -> str:
        return f"data:image/png;base64,{base64.b64encode(saved(blocks(rng.random(), 384, 288))).decode()}"

    asked = questions(rng, 6)
    return [
        [{"state": prose(rng, 1), "images": [data_url()], "questions": asked} for _ in range(scale)] for _ in range(2)
    ]


WORKLOADS: dict[str, Callable[[random.Random, int], Lanes]] = {
    make.__name__: make for make in (single, triage, rubric, agent, policy)
}
