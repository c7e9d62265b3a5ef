from tests.chaos import chaos, check


async def test_a_short_chaos_run():
    check(await chaos(calls=3000, callers=50, seed=1, outwait_replays=False))
