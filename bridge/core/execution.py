"""The upstream half of a call, from the choice of a session to the server's last word."""

import asyncio
from time import monotonic
from typing import Any

from adapters.errors import NotRun, UpstreamError
from adapters.jsontext import ANY, MEMBERS, TEXT, Members, decode, peek
from adapters.messages import LEGACY_URL_ELICITATION, Message
from adapters.transport import Exchange
from bridge.core.calls import Call
from bridge.core.group import SessionGroup, once_more_if_gone
from bridge.core.pooled import TICK_SECONDS, PooledSession
from bridge.protocol import translation
from bridge.protocol.capabilities import TASKS_CAPABILITY, runs_tools_as_tasks
from bridge.protocol.errors import Fault, MissingCapability
from bridge.protocol.mirrors import check_params, has_param_headers
from bridge.protocol.questions import ELICITED, Question, url_questions
from bridge.protocol.requests import Request
from bridge.protocol.tools import PLAIN, ToolFacts
from bridge.protocol.translation import Result

URL_COMPLETION_SECONDS = 30.0
_TASK_RESULT_ATTEMPTS = 3
_POLL_SECONDS = (0.5, 30.0)


class Declined(Fault):
    outcome = "declined"


async def execute(call: Call, group: SessionGroup) -> Result:
    request = call.request
    facts = await tool_facts(request, group) if request.method == "tools/call" else PLAIN
    if facts.mirrors:
        call.mirrors = facts.mirrors
        check_params(request.headers, facts.mirrors, request.params)
    return await once_more_if_gone(lambda: _attempt(call, group, facts))


async def tool_facts(request: Request, group: SessionGroup) -> ToolFacts:
    tool = request.name or ""
    facts = group.catalog.cached(tool)
    if facts is None:
        facts = await group.on_home(lambda home: group.catalog.fetch(tool, home))
    if facts is None and has_param_headers(request.headers):
        raise NotRun("the server did not list its tools, so Mcp-Param headers cannot be checked")
    return facts or PLAIN


async def _attempt(call: Call, group: SessionGroup, facts: ToolFacts) -> Result:
    request = call.request
    session = await group.choose(call)
    token = session.enter(call)
    succeeded = False
    try:
        if not session.is_open:
            await session.ready()
        call.server_info = session.server_info
        as_task = facts.needs_task and runs_tools_as_tasks(session.legacy.capabilities)
        if as_task and not request.capabilities.tasks:
            raise MissingCapability(TASKS_CAPABILITY)
        await _prepare(call, session)
        # A retry may bring a progress token, and a task shows progress as its status.
        may_show_progress = request.capabilities.interactive or request.capabilities.tasks
        wants_progress = request.progress_token or (may_show_progress and call.can_carry_questions)
        params = translation.legacy_params(request, token if wants_progress else None)
        if as_task:
            params["task"] = {"ttl": round(1000 * group.pool.settings.call_timeout)}
        answer = await _send(call, session, request.method, params)
        if answer.error and answer.error_code == LEGACY_URL_ELICITATION:
            answer = await _visit_urls(call, session, params, answer)
        if as_task and answer.result and "task" in answer.result:
            answer = await _follow_task(call, session, answer.result)
        succeeded = answer.result is not None and not translation.is_tool_error(answer.result)
        if call.missing_capability and not succeeded:
            raise MissingCapability(call.missing_capability)
        return _translate(request, answer, session)
    finally:
        session.leave(call, token, succeeded=succeeded)


async def _prepare(call: Call, session: PooledSession) -> None:
    request = call.request
    if request.method == "resources/read":
        translation.check_uri(request.name or "", session.legacy.version)
    try:
        if request.log_level is not None:
            await session.lower_log_level(request.log_level)
        if call.can_carry_questions and session.roots.are_wanted:
            await session.roots.collect(call)
    except UpstreamError as error:
        raise (NotRun(str(error)) if error.may_have_run else error) from None


def _translate(request: Request, answer: Message, session: PooledSession) -> Result:
    if answer.result is None:
        raise translation.modern_error(request, answer, session.legacy.capabilities)
    if request.method == "tools/list":
        session.group.catalog.read(answer.result)
    list_ttl = session.group.pool.settings.list_ttl
    return translation.modern_result(request.method, answer.result, session.server_info, list_ttl)


async def _send(call: Call, session: PooledSession, method: str, params: dict[str, Any]) -> Message:
    if call.outcome is not None:
        raise NotRun("the call was cancelled")
    call.exchange = Exchange(method, params, call.caller.headers, call)
    try:
        return await session.legacy.run(call.exchange)
    finally:
        call.exchange = None


async def _visit_urls(
    call: Call, session: PooledSession, params: dict[str, Any], answer: Message
) -> Message:
    """Error -32042 says that the call did not run, and which pages the user must visit first."""
    consented: list[Question] = []
    while answer.error_code == LEGACY_URL_ELICITATION and (visits := url_questions(answer)):
        if call.outcome is not None or not call.can_carry_questions:
            break
        if missing := visits[0].missing_capability(call.request.capabilities.legacy):
            raise MissingCapability(missing)
        if consented:
            # Accepting meant consent, and the user may still be at it.
            await _wait_for_completion(session, consented, visits)
            consented = []
        else:
            for reply in await call.ask_for_server(visits):
                if (action := decode(reply, ELICITED).action) != "accept":
                    message = f"The server needs a page to be visited, and the user chose {action}."
                    raise Declined(message, source="client", outcome="not_run")
            consented = [] if _are_complete(session, visits) else visits
        answer = await _send(call, session, call.request.method, params)
    return answer


def _are_complete(session: PooledSession, visits: list[Question]) -> bool:
    ids = (peek(visit.params.get("elicitationId"), TEXT) for visit in visits)
    return all(each in session.completed_elicitations for each in ids)


async def _wait_for_completion(session: PooledSession, *alternatives: list[Question]) -> None:
    give_up = monotonic() + URL_COMPLETION_SECONDS
    while monotonic() < give_up and not session.legacy.ended:
        if any(_are_complete(session, visits) for visits in alternatives):
            return
        await asyncio.sleep(TICK_SECONDS)


async def _follow_task(call: Call, session: PooledSession, created: Members) -> Message:
    """Wait on `tasks/result`, which also carries the task's questions."""
    task = peek(created["task"], MEMBERS) or {}
    task_id = peek(task.get("taskId"), TEXT)
    if task_id is None:
        raise UpstreamError("the server created a task without an id")
    params = {"taskId": task_id}
    if call.outcome is not None:
        await session.legacy.request("tasks/cancel", params)
        raise UpstreamError("the call was cancelled")
    call.legacy_task_id, session.legacy_tasks[task_id] = task_id, call
    call.notify("notifications/tasks/status", task)
    call.wake_watchers()
    polling = session.background.spawn(_poll_status(call, session, task_id, task))
    try:
        return await _task_result(call, session, params)
    finally:
        polling.cancel()
        session.legacy_tasks.pop(task_id, None)


async def _task_result(call: Call, session: PooledSession, params: dict[str, Any]) -> Message:
    """Unlike the call, this request only reads, so it may be repeated."""
    attempts_left = _TASK_RESULT_ATTEMPTS
    while True:
        started = monotonic()
        try:
            return await _send(call, session, "tasks/result", params)
        except UpstreamError as error:
            attempts_left = (
                attempts_left - 1 if monotonic() - started < 1 else _TASK_RESULT_ATTEMPTS
            )
            if not attempts_left or session.legacy.ended or call.outcome is not None:
                raise UpstreamError(f"the server's task was lost: {error}") from None
        await asyncio.sleep(_POLL_SECONDS[0])


async def _poll_status(call: Call, session: PooledSession, task_id: str, task: Members) -> None:
    """Status notifications are optional, and may have no stream to arrive on."""
    shortest, longest = _POLL_SECONDS
    while True:
        interval = peek(task.get("pollInterval"), ANY)
        seconds = interval / 1000 if isinstance(interval, int | float) else 1
        await asyncio.sleep(min(max(seconds, shortest), longest))
        task = (await session.legacy.request("tasks/get", {"taskId": task_id})).result or {}
        call.notify("notifications/tasks/status", task)
