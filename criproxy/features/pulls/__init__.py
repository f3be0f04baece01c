"""The pulls feature."""

from criproxy.features import Entry

ENTRY = Entry(
    feature="feature:PullFeature",
    kinds=("policy:PullPolicy", "policy:Prepull"),
    service="service:PullsService",
    metrics="metrics:register",
    commands={
        "pulls": ("cli:pulls", "List, watch or cancel pulls."),
        "pull": ("batch_cli:pull", "Pull images ahead of need."),
    },
)
