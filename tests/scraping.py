"""Read a daemon's HTTP pages."""

import http.client
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families


def get(daemon, path, verb="GET"):
    """The status and the body."""
    with closing(
        http.client.HTTPConnection(daemon.client.status().metrics_address, timeout=60)
    ) as connection:
        connection.request(verb, path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def total(text, name, **labels):
    """The sum of the samples of this name that have these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def metric(daemon, name, **labels):
    return total(get(daemon, "/metrics")[1], name, **labels)
