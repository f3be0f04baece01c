"""Draws how long each pod of a storm took to be Ready, with a panel for each setting."""

import matplotlib
from matplotlib.figure import Figure


def draw(path, scene, outcomes):
    figure = Figure(figsize=(3.2 * len(outcomes), 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(outcomes), sharex=True, sharey=True, squeeze=False)
    names = [pull.name for pull in scene.pulls]
    for panel, (setting, outcome) in zip(panels, outcomes.items(), strict=True):
        panel.barh(
            names,
            [outcome.ready_seconds[name] for name in names],
            left=[pull.after_seconds for pull in scene.pulls],
            color="tab:blue" if setting == "criproxy" else "tab:gray",
        )
        panel.set(
            title=f"{setting}: mean {outcome.mean_seconds:.1f} s", xlabel="seconds, from created to Ready"
        )
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "storm"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
