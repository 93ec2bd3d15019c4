"""A request's life, as one table of states and transitions.

Theory of operation
-------------------

Every request starts as NEW, and the decision point moves it on once: it is allowed, denied or held.

An allowed request is OPEN. Whoever knows its id may report its outcome, once. That is how a `Client` works. An
enforcement point inside `serve` takes the request instead, in the same turn of the event loop. It is then GRANTED:
only the holder of the grant can finish it, so an agent that learns the id cannot write history.

A grant can be rechecked while its operation goes on, and is REVOKED if the policy would now deny it. What was done
until then has still happened, so a revoked request is finished too. An operation may outlast its outcome, as a
download outlasts its status. So an ENDED request can still be revoked, and gets no second outcome.

A HELD request has been logged as a denial, and never becomes allowed. When it is RELEASED, a new request with the same
content is decided afresh, so nothing is allowed on a verdict from before the wait. If that one is held too, the wait
goes on. When the wait is given up (declined, expired, withdrawn or suspended), a refusal is logged and it is DENIED.

    NEW --allow--> OPEN --report--------------------------------> ENDED
     |              `--take--> GRANTED --finish-----------------> ENDED
     |                            `--revoke--> REVOKED --finish--> ENDED
     |--deny--> DENIED
     `--hold--> HELD --release--> RELEASED, and another request is NEW
                 `--give up--> DENIED

The state is kept by whoever may move it on: `Recent` for a request that is known by its id, a `Hold` while it waits,
and a `Claim` once it has been taken. Each asks this table for the next state. Only OPEN is not spelt out: it is an
`Open`, which has the event that the outcome will repeat.
"""

from enum import StrEnum, auto


class State(StrEnum):
    NEW = auto()
    OPEN = auto()
    GRANTED = auto()
    REVOKED = auto()
    ENDED = auto()
    HELD = auto()
    RELEASED = auto()
    DENIED = auto()


class Trigger(StrEnum):
    ALLOW = auto()
    DENY = auto()
    HOLD = auto()
    REPORT = auto()
    TAKE = auto()
    FINISH = auto()
    REVOKE = auto()
    RELEASE = auto()
    GIVE_UP = auto()


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.NEW: {Trigger.ALLOW: State.OPEN, Trigger.DENY: State.DENIED, Trigger.HOLD: State.HELD},
    State.OPEN: {Trigger.REPORT: State.ENDED, Trigger.TAKE: State.GRANTED},
    State.GRANTED: {Trigger.FINISH: State.ENDED, Trigger.REVOKE: State.REVOKED},
    State.REVOKED: {Trigger.FINISH: State.ENDED, Trigger.REVOKE: State.REVOKED},
    State.ENDED: {Trigger.REVOKE: State.ENDED},
    State.HELD: {Trigger.HOLD: State.HELD, Trigger.RELEASE: State.RELEASED, Trigger.GIVE_UP: State.DENIED},
    State.RELEASED: {},
    State.DENIED: {},
}
"""The state that follows, by state and trigger. What is not here cannot happen, and looking it up raises `KeyError`."""
