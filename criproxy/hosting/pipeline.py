"""All that a call passes: the journal, the features and the inventory."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from criproxy import features
from criproxy.core.objects import ObjectReader
from criproxy.core.scope import Scope
from criproxy.core.settings import Settings
from criproxy.core.state import StateFolder
from criproxy.core.supervision import keep_running
from criproxy.cri.client import RuntimeClient
from criproxy.features.base import Context, Feature
from criproxy.hosting.host import FeatureHost
from criproxy.inventory.inventory import Inventory
from criproxy.notices.bus import Notices
from criproxy.notices.metrics import Registry
from criproxy.relay.chain import Chain
from criproxy.relay.guard import Guard
from criproxy.runtimes.detect import Runtimes
from criproxy.runtimes.statuses import StrayFilter
from criproxy.telemetry.journal import Journal


class Pipeline:
    def __init__(
        self,
        makers: Mapping[str, Callable[[Context], Feature]],
        settings: Settings,
        notices: Notices,
        state: StateFolder,
        runtime: RuntimeClient,
        inventory: Inventory,
        cluster: ObjectReader,
        registry: Registry,
        *,
        logs_calls: bool,
    ) -> None:
        self.journal = journal = Journal(inventory, notices if logs_calls else None)
        guarded = Scope(partial(notices.crashed, "journal")).guarded
        self.chain = chain = Chain(runtime.route, guarded(journal.begin), guarded(journal.end))
        self.context = Context(
            settings=settings,
            notices=notices,
            state=state,
            runtime=runtime,
            runtimes=Runtimes(runtime, state, notices),
            inventory=inventory,
            cluster=cluster,
            rewire=chain.rewire,
            dispatch=lambda call: chain.unary(call.method)(call),
            last_arrival=journal.last_arrival,
        )
        self.hosts: dict[str, FeatureHost] = {}
        for name, make in makers.items():
            entry = features.entry(name)
            service = features.part(name, entry.service) if entry.service else None
            self.hosts[name] = host = FeatureHost(name, make, service, self.context, chain)
            if entry.metrics:
                features.part(name, entry.metrics)(registry, partial(getattr, host, "feature"))
        strays = StrayFilter(self.context.runtimes)
        chain.put(Guard(strays, partial(notices.crashed, strays.name)))
        # The inventory is last, so it learns what the runtime did even if a fault hides that.
        chain.put(Guard(inventory, partial(notices.crashed, inventory.name)))

    async def run(self) -> None:
        crashed = partial(self.context.notices.crashed, "runtimes", "background work")
        async with asyncio.TaskGroup() as group:
            for host in self.hosts.values():
                group.create_task(host.run())
            for runtime in self.context.runtimes.known.values():
                group.create_task(keep_running(runtime.tidy, crashed))
