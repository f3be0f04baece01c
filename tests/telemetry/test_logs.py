import json
import os

from criproxy.core.subject import Pod, Subject
from criproxy.notices.bus import FeatureCrashed, Notice, Notices
from criproxy.relay.call import Code
from criproxy.telemetry.logs import MAX_QUEUED_LINES, Logs
from tests.waiting import wait_for


class Sample(Notice):
    name = "sample.seen"

    subject: Subject
    value: object


SUBJECT = Subject(Pod("prod", "web\x1b[2J", "uid", {"token": "SECRET"}), images=("nginx",))


def logged(tmp_path, *notices, level="info"):
    with open(tmp_path / "log", "wb") as file:
        logs = Logs(level, "json", file.fileno())
        for notice in (*notices, FeatureCrashed.of("the", "end", KeyError())):
            logs.notice(notice)
        wait_for(lambda: "feature.crashed" in (tmp_path / "log").read_text())
    return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()[:-1]]


def test_a_notice_becomes_one_safe_line(tmp_path):
    value = [Code.NOT_FOUND, float("inf"), "https://cdn.example/x?sig=SECRET", b"SECRET"]
    [line] = logged(tmp_path, Sample(subject=SUBJECT, value=value))
    del line["timestamp"]
    assert line == {
        "event": "sample.seen",
        "level": "info",
        "pod": r"prod/web\x1b[2J",
        "image": "nginx",
        "value": ["NotFound", "inf", "https://cdn.example/x?REDACTED", "<bytes>"],
    }


def test_lower_levels_are_left_out(tmp_path):
    assert logged(tmp_path, Sample(subject=SUBJECT, value=1), level="warning") == []


def test_a_blocked_reader_costs_lines_and_no_waiting():
    read_end, write_end = os.pipe()
    logs = Logs("info", "json", write_end)
    for _ in range(2 * MAX_QUEUED_LINES):
        logs.notice(Sample(subject=SUBJECT, value="x" * 100))
    assert logs.writer.dropped > MAX_QUEUED_LINES / 2
    os.close(read_end)  # the write end stays open: its number mustn't be reused under the writer


def test_a_listeners_bug_is_reported_without_its_text_and_the_others_still_hear():
    notices, heard = Notices(), []
    notices.subscribe(Notice, lambda notice: {}["SECRET"])
    notices.subscribe(Notice, heard.append)
    notices.publish(Sample(subject=SUBJECT, value=1))
    assert [notice.name for notice in heard] == ["feature.crashed", "sample.seen"]
    assert heard[0].error == "KeyError"
    assert "SECRET" not in repr(heard[0])
