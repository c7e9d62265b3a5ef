"""Limits that no single caller can use up."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bridge.protocol.errors import OverLimit
from bridge.settings import UpstreamSettings


class Quota:
    __slots__ = ("_by_account", "_limit", "_option", "_share", "_what", "used")

    def __init__(self, what: str, option: str, limit: int, share: float) -> None:
        self.used = 0
        self._what = what
        self._option = option
        self._limit = limit
        self._share = math.ceil(limit * share)
        self._by_account: dict[Hashable, int] = {}

    def take(self, account: Hashable, amount: int = 1) -> None:
        own = self._by_account.get(account, 0) + amount
        if self.used + amount > self._limit:
            raise OverLimit(self._what, self._option, self._limit)
        if own > self._share:
            option = f"{self._option} and --caller-share"
            raise OverLimit(f"{self._what} for one caller", option, self._share, status=429)
        self._by_account[account] = own
        self.used += amount

    def release(self, account: Hashable, amount: int = 1) -> None:
        self.used -= amount
        if own := self._by_account.pop(account) - amount:
            self._by_account[account] = own

    @contextmanager
    def held(self, account: Hashable) -> Iterator[None]:
        self.take(account)
        try:
            yield
        finally:
            self.release(account)


class Quotas:
    def __init__(self, settings: UpstreamSettings) -> None:
        share = settings.caller_share
        self.calls = Quota("calls in flight", "--max-calls", settings.max_calls, share)
        self.parked = Quota("parked calls", "--max-parked", settings.max_parked, share)
        self.listeners = Quota("listeners", "--max-listeners", settings.max_listeners, share)
        self.tasks = Quota("tasks", "--max-tasks", settings.max_tasks, share)
        self.task_bytes = Quota(
            "bytes of task results", "--max-task-bytes", settings.max_task_bytes, share
        )
