from criproxy.node import pressure


def test_the_ten_second_average_of_some_is_read_or_else_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(pressure, "FOLDER", tmp_path)
    (tmp_path / "memory").write_text("some avg10=12.50 avg60=3.00 total=9\nfull avg10=7.00 avg60=1.00\n")
    (tmp_path / "io").write_text("")
    assert [pressure.read_percent(each) for each in ("memory", "io", "cpu")] == [12.5, None, None]
