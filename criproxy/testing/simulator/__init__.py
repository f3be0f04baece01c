"""A stateful container runtime that runs nothing: pods, timed pulls, resources, statistics and events."""

from criproxy.testing.simulator.runtime import SimulatedRuntime
from criproxy.testing.simulator.server import ReceivedCall

__all__ = ["ReceivedCall", "SimulatedRuntime"]
