"""The resize feature."""

from criproxy.features import Entry

ENTRY = Entry(
    feature="feature:ResizeFeature",
    kinds=("policy:ResizePolicy",),
    service="service:ResizesService",
    metrics="metrics:register",
    commands={
        "resizes": ("cli:resizes", "List recent verdicts on resizes."),
        "policy test": ("cases_cli:test", "Run resize policies against test cases."),
    },
)
