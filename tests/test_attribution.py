"""The rules of "which call asked?", without I/O."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from bridge.protocol.attribution import HOLD_SECONDS, Floor, Habit, Habits, Runner


def floor_with(**calls):
    habits = Habits()
    floor, runners = Floor(habits), []
    for name, habit in calls.items():
        if habit is not Habit.NEW:
            habits.record(name, habit)
        runners.append(Runner(name, name))
        floor.enter(runners[-1])
    return floor, habits, *runners


def test_the_only_call_gets_it_and_none_means_refusal():
    floor, habits, call = floor_with(a=Habit.QUIET)
    assert floor.ask("q", 0) == [("q", "a")]
    floor.leave(call, succeeded=True, now=0)
    assert habits.of("a") is Habit.ASKING
    assert floor.ask("q", 0) == [("q", None)]


def test_calls_drop_out_as_they_succeed_and_latecomers_never_count():
    floor, habits, _, b = floor_with(a=Habit.NEW, b=Habit.NEW)
    assert floor.ask("q", 0) == []
    floor.enter(Runner("late", "late"))
    assert floor.leave(b, succeeded=True, now=5) == [("q", "a")]
    assert habits.of("b") is Habit.QUIET


def test_quiet_calls_drop_out_after_a_second():
    floor, *_ = floor_with(a=Habit.ASKING, b=Habit.QUIET)
    assert floor.ask("q", 0) == floor.decide(0.9) == []
    assert floor.decide(1) == [("q", "a")]


def test_a_prompt_second_question_stays_with_its_parked_call():
    floor, _, a, _ = floor_with(a=Habit.ASKING, b=Habit.QUIET)
    a.parked_since = 0
    assert floor.ask("q", 0.05) == floor.decide(1) == []
    assert floor.decide(1.1) == [("q", "a")]


def test_a_long_parked_call_is_passed_over():
    floor, _, a, _ = floor_with(a=Habit.ASKING, b=Habit.NEW)
    a.parked_since = 0
    assert floor.ask("q", 2) == [("q", "b")]


def test_doubt_ends_in_refusal_and_marks_the_tools():
    floor, habits, a, _ = floor_with(a=Habit.NEW, b=Habit.NEW)
    floor.ask("q", 0)
    assert floor.leave(a, succeeded=False, now=0) == [("q", None)]
    assert habits.of("a") is habits.of("b") is Habit.ASKING

    floor, *_ = floor_with(a=Habit.NEW, b=Habit.NEW)
    assert floor.ask("q", 0) == floor.decide(HOLD_SECONDS - 1) == []
    assert floor.decide(HOLD_SECONDS) == [("q", None)]

    floor, *_ = floor_with(a=Habit.NEW, b=Habit.NEW)
    assert floor.ask("q", 0) == floor.ask("r", 0) == []
    assert floor.decide(1) == [("q", None), ("r", None)]


class Session(RuleBasedStateMachine):
    """Calls enter in any order. A tool that has run quietly stays so, and an asker waits."""

    def __init__(self):
        super().__init__()
        self.floor, self.now = Floor(Habits()), 0.0
        self.runners, self.asked_at = [], {}

    def running(self, *kinds):
        waiting = set(self.asked_at)
        return [
            r
            for r in self.runners
            if r.tool[0] in kinds and r not in waiting and r.parked_since is None
        ]

    def check(self, verdicts):
        for asker, call in verdicts:
            del self.asked_at[asker]
            assert call in (None, asker.call)
            if call is not None and asker in self.runners:
                asker.parked_since = self.now

    @rule(tool=st.sampled_from(["quiet 1", "quiet 2", "asks 1", "asks 2"]))
    def enter(self, tool):
        self.runners.append(Runner(object(), tool))
        self.floor.enter(self.runners[-1])

    @precondition(lambda self: self.running("a"))
    @rule(data=st.data())
    def ask(self, data):
        asker = data.draw(st.sampled_from(self.running("a")))
        self.asked_at[asker] = self.now
        self.check(self.floor.ask(asker, self.now))

    @precondition(lambda self: self.running("q"))
    @rule(data=st.data())
    def succeed(self, data):
        self.leave(data.draw(st.sampled_from(self.running("q"))), succeeded=True)

    @precondition(lambda self: self.runners)
    @rule(data=st.data())
    def fail(self, data):
        self.leave(data.draw(st.sampled_from(self.runners)), succeeded=False)

    def leave(self, runner, succeeded):
        self.runners.remove(runner)
        self.check(self.floor.leave(runner, succeeded=succeeded, now=self.now))

    @rule()
    def answer(self):
        for runner in self.runners:
            runner.parked_since = None

    @rule(seconds=st.sampled_from([0.1, 0.6, 1, 31]))
    def wait(self, seconds):
        self.now += seconds
        self.check(self.floor.decide(self.now))

    @invariant()
    def nothing_is_lost_or_held_too_long(self):
        assert set(self.floor.held) == set(self.asked_at)
        assert all(self.now - at < HOLD_SECONDS for at in self.asked_at.values())


TestNoQuestionReachesAnotherCall = Session.TestCase
TestNoQuestionReachesAnotherCall.settings = settings(max_examples=150, stateful_step_count=30)
