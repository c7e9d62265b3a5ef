"""Which call asked? The rules for questions that arrive on a stream shared by a session's calls.

- A question goes to a call that was in flight when it arrived, and only once no other is likely.
- When in doubt it is refused, never guessed.
- Every question gets exactly one verdict, within `HOLD_SECONDS`.

Time is an argument, so that the rules can be tested without waiting.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

SETTLE_SECONDS = 1.0
HOLD_SECONDS = 30.0
MAX_HELD_QUESTIONS = 256
MAX_REMEMBERED_TOOLS = 20_000

C = TypeVar("C")
Q = TypeVar("Q")


class Habit(Enum):
    NEW = "new"
    QUIET = "quiet"
    ASKING = "asking"


class Habits:
    """What one upstream's tools have been seen to do. A forgotten tool is new again."""

    def __init__(self) -> None:
        self._habits: dict[Hashable, Habit] = {}

    def of(self, tool: Hashable) -> Habit:
        return self._habits.get(tool, Habit.NEW)

    def record(self, tool: Hashable, habit: Habit) -> None:
        if self._habits.get(tool) is not Habit.ASKING:
            self._habits[tool] = habit
            if len(self._habits) > MAX_REMEMBERED_TOOLS:
                del self._habits[next(iter(self._habits))]


@dataclass(slots=True, eq=False)
class Runner(Generic[C]):
    """A request in flight. One without a call can win a question, which is then refused."""

    call: C | None
    tool: Hashable
    parked_since: float | None = None
    #: Its answer is waiting for its turn, which new calls must not take.
    resuming: bool = False

    def is_settled(self, now: float) -> bool:
        return self.parked_since is not None and now - self.parked_since >= SETTLE_SECONDS


@dataclass(slots=True, eq=False)
class _Held(Generic[C, Q]):
    question: Q
    arrived: float
    candidates: list[Runner[C]]
    #: Those that had long been parked when it arrived.
    unlikely: set[Runner[C]]


class Floor(Generic[C, Q]):
    """The calls in flight on one session, and the questions that no call has got yet.

    A verdict pairs a question with its call, or with None for a refusal.
    """

    __slots__ = ("_habits", "_held", "_runners")

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._runners: dict[Runner[C], None] = {}
        self._held: list[_Held[C, Q]] = []

    @property
    def held(self) -> list[Q]:
        return [held.question for held in self._held]

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def is_clear(self, now: float) -> bool:
        """Whether a question from a call that entered now could only be its own."""
        return all(
            self._is_quiet(runner) or (runner.is_settled(now) and not runner.resuming)
            for runner in self._runners
        )

    def may_resume(self, parked: Runner[C], now: float) -> bool:
        return not any(
            self._habits.of(runner.tool) is Habit.ASKING and not runner.is_settled(now)
            for runner in self._runners
            if runner is not parked
        )

    def enter(self, runner: Runner[C]) -> None:
        self._runners[runner] = None

    def leave(self, runner: Runner[C], *, succeeded: bool, now: float) -> list[tuple[Q, C | None]]:
        del self._runners[runner]
        if succeeded:
            self._habits.record(runner.tool, Habit.QUIET)
        verdicts: list[tuple[Q, C | None]] = []
        for held in [held for held in self._held if runner in held.candidates]:
            if succeeded:
                held.candidates.remove(runner)
            else:  # it may have given up on this very question
                verdicts.append(self._refuse(held))
        return verdicts + self.decide(now) if self._held else verdicts

    def ask(self, question: Q, now: float) -> list[tuple[Q, C | None]]:
        if len(self._held) >= MAX_HELD_QUESTIONS:
            return [(question, None)]
        unlikely = {runner for runner in self._runners if runner.is_settled(now)}
        self._held.append(_Held(question, now, list(self._runners), unlikely))
        return self.decide(now)

    def withdraw(self, question: Q) -> None:
        self._held = [held for held in self._held if held.question is not question]

    def decide(self, now: float) -> list[tuple[Q, C | None]]:
        verdicts: list[tuple[Q, C | None]] = []
        waiting = len(self._held)
        for held in list(self._held):
            likely = self._likely(held, now)
            age = now - held.arrived
            if len(likely) == 1:
                self._held.remove(held)
                self._habits.record(likely[0].tool, Habit.ASKING)
                verdicts.append((held.question, likely[0].call))
            elif not likely or age >= (SETTLE_SECONDS if waiting >= len(likely) else HOLD_SECONDS):
                # With a question for each of them, none will finish and so drop out.
                verdicts.append(self._refuse(held, likely))
        return verdicts

    def _likely(self, held: _Held[C, Q], now: float) -> list[Runner[C]]:
        """Narrow the candidates step by step. No step may leave nobody."""
        likely = [each for each in held.candidates if each not in held.unlikely] or held.candidates
        if now - held.arrived >= SETTLE_SECONDS:
            likely = [each for each in likely if not self._is_quiet(each)] or likely
            likely = [each for each in likely if not each.is_settled(now)] or likely
        return likely

    def _refuse(self, held: _Held[C, Q], suspects: list[Runner[C]] | None = None) -> tuple[Q, None]:
        self._held.remove(held)
        for runner in held.candidates if suspects is None else suspects:
            self._habits.record(runner.tool, Habit.ASKING)
        return held.question, None

    def _is_quiet(self, runner: Runner[C]) -> bool:
        return self._habits.of(runner.tool) is Habit.QUIET
