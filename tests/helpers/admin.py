"""An approver at `serve`'s desk socket."""

from enforcer.ipc import admin_requests
from enforcer.ipc.admin_client import NotServing, send
from tests.helpers.support import eventually


def waiting(state):
    try:
        return send(state, admin_requests.Approvals(), admin_requests.Listing).waiting
    except NotServing:
        return []


def awaited(state, count=1):
    return eventually(lambda: len(found := waiting(state)) == count and found)


def answer(state, request, yes=True, note=""):
    return send(
        state,
        (admin_requests.Approve if yes else admin_requests.Deny)(request.request_id, "operator", note),
        admin_requests.Answered,
    )


def answer_next(state, yes=True):
    """Returns the request as the approver saw it."""
    answer(state, request := awaited(state)[0], yes)
    return request
