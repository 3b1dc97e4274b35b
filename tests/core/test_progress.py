from tapgate.core.progress import Forecast


def test_the_time_left_follows_from_the_rate_since_the_first_rows():
    now = [0]
    forecast = Forecast(lambda: now[0])
    forecast.expect({"a": 1_000, "b": 99_000})
    now[0] = 50  # a wait for the snapshot to begin
    forecast.note({"a": 500, "log": 70_000})
    assert forecast.text() == "500 of about 100,000 rows (0%)"
    now[0] = 150
    forecast.note({"a": 2_000, "b": 500})
    assert forecast.text() == "2,500 of about 101,000 rows (2%), about 1 h 22 min left"
    forecast.expect({"b": 500})
    assert forecast.text() is None
