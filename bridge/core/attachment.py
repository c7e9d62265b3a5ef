"""A request attached to a call. It ends with the outcome, a round of questions or a task handle."""

import math
from time import monotonic

from adapters.errors import Denied
from adapters.jsontext import TEXT, Members, peek
from adapters.messages import encode_notification
from bridge.core.calls import Call
from bridge.core.outbox import Outbox, Stream
from bridge.core.parking import Parking
from bridge.core.tasks import Tasks
from bridge.protocol.errors import Cancelled
from bridge.protocol.requests import LOG_LEVELS, Request
from bridge.protocol.translation import Result, with_own_meta

_LEVEL_RANKS = {level: rank for rank, level in enumerate(LOG_LEVELS)}


class Attachment(Outbox):
    __slots__ = ("_call", "_refusal", "_request")

    def __init__(self, call: Call, request: Request) -> None:
        super().__init__()
        self._call = call
        self._request = request
        self._refusal: Denied | None = None

    def notify(self, method: str, params: Members) -> None:
        request = self._request
        if method == "notifications/progress" and request.progress_token:
            params = {**params, "progressToken": request.progress_token}
        elif method != "notifications/message" or not _is_wanted(params, request.log_level):
            return
        self.put(encode_notification(method, with_own_meta(params, {})))

    def answers_refused(self, error: Denied) -> None:
        self._refusal = error

    async def attend(self, stream: Stream, parking: Parking, tasks: Tasks) -> Result:
        call = self._call
        call.attach(self)
        try:
            return await self._follow(stream, parking, tasks)
        except Denied:
            raise
        except BaseException:
            if call.outcome is None and call.watchers == [self]:
                call.cancel(Cancelled("the client went away"))
                parking.unpark(call)
            raise
        finally:
            call.watchers.remove(self)

    async def _follow(self, stream: Stream, parking: Parking, tasks: Tasks) -> Result:
        call, settings = self._call, tasks.settings
        now = monotonic()
        keep_alive_at = now + settings.keep_alive
        may_be_task = self._request.capabilities.tasks and self._request.method == "tools/call"
        task_at = now + settings.task_after if may_be_task and settings.task_after else math.inf
        while True:
            round_at = self._round_time()
            if self.messages:
                await stream.send(self.take())
                keep_alive_at = monotonic() + settings.keep_alive
            elif call.task is not None and may_be_task:
                parking.unpark(call)
                return call.task.as_result(call.task.summary(), "task")
            elif call.outcome is not None:
                parking.unpark(call)
                if isinstance(call.outcome, Exception):
                    raise call.outcome
                return call.outcome
            elif self._refusal is not None:
                raise self._refusal
            elif may_be_task and call.legacy_task_id is not None:
                may_be_task, task_at = tasks.adopt(call), math.inf
            elif now >= round_at:
                return parking.input_required(call)
            elif now >= task_at:
                may_be_task, task_at = tasks.adopt(call), math.inf
            elif now >= keep_alive_at:
                await stream.keep_alive()
                keep_alive_at = monotonic() + settings.keep_alive
            else:
                await self.wait(min(round_at, task_at, keep_alive_at) - now)
            now = monotonic()

    def _round_time(self) -> float:
        """When to ask the client: not while the answers that it gave are on their way."""
        questions = self._call.questions
        if not questions or any(each.answer is not None for each in questions.values()):
            return math.inf
        return self._call.round_closes_at


def _is_wanted(log: Members, least: int | None) -> bool:
    return least is not None and _LEVEL_RANKS.get(peek(log.get("level"), TEXT) or "", -1) >= least
