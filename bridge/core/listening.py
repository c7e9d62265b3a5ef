"""One `subscriptions/listen` stream, from its acknowledgement to its completion result."""

from collections.abc import Sequence
from contextlib import ExitStack
from time import monotonic

from msgspec import Raw

from adapters.messages import SERVER_INFO, SUBSCRIPTION_ID
from bridge.core.outbox import Stream
from bridge.core.subscriptions import Listener
from bridge.core.tasks import Task
from bridge.core.upstream import Upstream
from bridge.protocol.callers import Caller
from bridge.protocol.requests import Request
from bridge.protocol.translation import UNNAMED_SERVER, Result

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
TASK_STATUS = "notifications/tasks"


async def listen(
    upstream: Upstream,
    listener: Listener,
    tasks: Sequence[Task],
    request: Request,
    caller: Caller,
    stream: Stream,
) -> Result:
    # Only a task's latest state is sent. One that finished before the stream began counts too.
    changed = {task: None for task in tasks if task.call.outcome or task.call.questions}

    def on_task_change(task: Task) -> None:
        changed[task] = None
        listener.wake()

    with ExitStack() as cleanup:
        cleanup.enter_context(upstream.quotas.listeners.held(caller.account))
        group = cleanup.enter_context(upstream.group_of(request, caller))
        upstream.listeners.add(listener)
        cleanup.callback(upstream.listeners.discard, listener)
        for task in tasks:
            task.subscribers.add(on_task_change)
            cleanup.callback(task.subscribers.discard, on_task_change)
            listener.honoured.task_ids.append(task.id)
        server_info = (await group.confirm_access(caller)).server_info
        cleanup.callback(group.subscriptions.remove, listener)
        await group.subscriptions.add(listener)
        honoured = {"notifications": listener.honoured}
        await stream.send([listener.encode(ACKNOWLEDGED, honoured)])

        keep_alive = upstream.settings.keep_alive
        silent_until = monotonic() + keep_alive
        while listener.messages or not listener.is_ended:
            if listener.messages:
                await stream.send(listener.take())
            elif changed:
                await upstream.confirm_reader(request, caller)
                states = [listener.encode(TASK_STATUS, task.details()) for task in changed]
                changed.clear()
                await stream.send(states)
            elif monotonic() >= silent_until:
                await stream.keep_alive()
            else:
                await listener.wait(silent_until - monotonic())
                continue
            silent_until = monotonic() + keep_alive
    if listener.ending is not None:
        raise listener.ending
    return completion(listener.id, server_info)


def completion(request_id: Raw, server_info: Raw = UNNAMED_SERVER) -> Result:
    meta = {SUBSCRIPTION_ID: request_id, SERVER_INFO: server_info}
    return {"resultType": "complete", "_meta": meta}
