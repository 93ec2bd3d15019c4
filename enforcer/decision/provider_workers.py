"""In `serve`, a provider runs in a worker process, under a time limit, before its request is stamped and decided."""

import pickle
import sys
from collections.abc import Sequence
from functools import partial

from enforcer.base.workers import JobFailed, Workers
from enforcer.decision import provider_code
from enforcer.decision.holds import Resumable, result_of
from enforcer.decision.providers import BoundProviders, to_python
from rules.monitor import Answers, ProviderCall, ProviderError

_MAX_PROCESSES, _LOAD_SECONDS = 8, 60


class ProviderWorkers:
    """Those of one policy."""

    def __init__(self, bound: BoundProviders) -> None:
        self._bound = bound
        prepare = partial(provider_code.prepare_worker, sys.path, bound.modules)
        self.workers = Workers(_MAX_PROCESSES, prepare, _LOAD_SECONDS)
        bound.refuse_slow_calls()

    def start(self) -> None:
        """No request then waits for the operator's modules to load, nor behind a call that hogs the interpreter."""
        if self._bound.modules:
            self.workers.start(2)

    def answers(self, calls: Sequence[ProviderCall]) -> Resumable[Answers]:
        """For the slow calls of one request, in order, as far as the first that fails."""
        answers: Answers = {}
        for call, arguments in calls:
            if not self._bound.is_slow(call, arguments):
                continue
            self.start()  # One may have been stopped.
            made = self._bound.implementations(call)
            job = self.workers.submit_alone(
                provider_code.call_in_worker,
                [one.callable for one in made],
                [[*map(to_python, values)] for values in arguments],
                time_limit=max(one.timeout_seconds for one in made),
            )
            try:
                if isinstance(result := (yield from result_of(job)), str):
                    raise ProviderError(result)
                answers[call.text] = self._bound.typed(call, partial(pickle.loads, result))
            except (JobFailed, ProviderError) as error:
                return answers | {call.text: ProviderError(str(error))}
        return answers
