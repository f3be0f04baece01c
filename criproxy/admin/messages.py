"""Our values as admin messages. Text from outside is made safe here, before any client sees it."""

from google.protobuf.timestamp_pb2 import Timestamp

from criproxy.admin.v1 import common_pb2
from criproxy.core.subject import Subject
from criproxy.core.text import safe


def timestamp(unix_seconds: float) -> Timestamp:
    return Timestamp(seconds=int(unix_seconds), nanos=int(unix_seconds % 1 * 1e6) * 1000)


def subject_message(subject: Subject) -> common_pb2.Subject:
    pod = subject.pod
    return common_pb2.Subject(
        namespace=safe(pod.namespace) if pod else "",
        pod=safe(pod.name) if pod else "",
        pod_uid=safe(pod.uid) if pod else "",
        container=safe(subject.container or ""),
        image=safe(subject.image or ""),
    )
