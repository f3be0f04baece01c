"""Whether the kubelet uses the proxy, lets it schedule, and will go on doing so."""

from collections.abc import Iterator

from criproxy.doctor.cluster import SOCKET_ANNOTATION
from criproxy.doctor.findings import Finding
from criproxy.doctor.survey import Survey
from criproxy.node.kubelet import CRIO_SUFFIX, KUBEADM_FLAGS

#: Three times the longest that a kubelet goes without a call.
SILENCE_SECONDS = 90
_INSTALL = "run `criproxy install --parallel-pulls --restart-kubelet`; or"


def configuration(survey: Survey) -> Iterator[Finding]:
    if (kubelet := survey.kubelet) is None:
        problem = survey.kubelet_problem or "no kubelet is running; start it, or name its --kubelet-config"
        message, _, cure = problem.rpartition("; ")
        yield Finding("kubelet", "error", message, cure)
        return
    files = ", ".join(map(str, kubelet.files)) or "no file"
    for problem in kubelet.problems:
        yield Finding("kubelet", "error", problem, "mend it: the kubelet can't start with it either")
    if kubelet.process is None and (obstacle := survey.launch.obstacle):
        cure = "run this again with --kubelet-pid, or --kubelet-config"
        yield Finding("kubelet", "skipped", f"the kubelet's settings are unknown: {obstacle}", cure)
    elif kubelet.process is None and survey.launch.settings_file:
        message = f"read the settings of {survey.launch.unit}, and {files}"
        yield Finding("kubelet", "note", message, "restart that unit after a change to them")
    elif kubelet.process is None:
        message = f"no running kubelet was looked at, so flags may override what was read from {files}"
        yield Finding(
            "kubelet", "note", message, "run this again while the kubelet runs, or with --kubelet-pid"
        )
    elif kubelet.newer_files:
        message = f"the kubelet started before the last change to {', '.join(map(str, kubelet.newer_files))}"
        yield Finding("kubelet", "warning", message, "restart the kubelet; these findings describe the files")
    elif not kubelet.problems:
        yield Finding("kubelet", "ok", f"read the flags of process {kubelet.process.pid}, and {files}")


def endpoint(survey: Survey) -> Iterator[Finding]:
    if (kubelet := survey.kubelet) is None:
        return
    runtime, images = kubelet["containerRuntimeEndpoint"], kubelet.image_endpoint
    has_runtime, has_images = survey.is_proxy(runtime.value), survey.is_proxy(images.value)
    if not kubelet.knows(runtime.name, "imageServiceEndpoint"):
        yield _unknown("kubelet-endpoint", "whether the kubelet is pointed at the proxy")
    elif not has_runtime and not has_images:
        message = f"the kubelet isn't pointed at the proxy, but at {runtime.value} (from {runtime.origin})"
        cure = f"run `criproxy install --restart-kubelet`; or {runtime.cure(survey.endpoint)}"
        yield Finding("kubelet-endpoint", "error", message, cure)
    elif not has_images:
        message = f"pulls go around the proxy, to {images.value} (from {images.origin})"
        yield Finding("kubelet-endpoint", "warning", message, images.cure(survey.endpoint))
    elif kubelet.process and not survey.is_bypassed and survey.daemon.quiet_seconds > SILENCE_SECONDS:
        message = f"the kubelet names the proxy, but hasn't called it for {survey.daemon.quiet_seconds:.0f}s"
        yield Finding("kubelet-endpoint", "error", message, "restart the kubelet")
    elif not has_runtime:
        message = "only image calls pass through the proxy, so resize policies have no effect"
        yield Finding("kubelet-endpoint", "note", message, f"to have them, {runtime.cure(survey.endpoint)}")
    else:
        yield Finding("kubelet-endpoint", "ok", f"the kubelet is pointed at {survey.endpoint}")


def pull_limits(survey: Survey) -> Iterator[Finding]:
    if (kubelet := survey.kubelet) is None:
        return
    serial, cap, rate = (
        kubelet["serializeImagePulls"],
        kubelet["maxParallelImagePulls"],
        kubelet["registryPullQPS"],
    )
    if not kubelet.knows(serial.name):
        yield _unknown("serialize-image-pulls", serial.name)
    elif serial.value:
        message = f"serializeImagePulls is true (from {serial.origin}), so the proxy sees one pull at a time"
        yield Finding("serialize-image-pulls", "warning", message, f"{_INSTALL} {serial.cure('false')}")
    if not (is_sound := kubelet.knows(cap.name)):
        yield _unknown("max-parallel-image-pulls", cap.name)
    elif cap.value:
        message = (
            f"maxParallelImagePulls is {cap.value}, so further pulls wait in the kubelet, in order of arrival"
        )
        yield Finding(
            "max-parallel-image-pulls", "warning", message, f"{cap.cure(None)}; use a PullPolicy instead"
        )
    if not kubelet.knows(rate.name):
        yield _unknown("registry-pull-qps", rate.name)
    elif rate.value > 0:
        message = (
            f"registryPullQPS is {rate.value} (from {rate.origin}), so the kubelet fails a burst of pulls "
            "before the proxy can queue them"
        )
        yield Finding("registry-pull-qps", "warning", message, f"{_INSTALL} {rate.cure('0')}")
    if is_sound and not (serial.value or cap.value or rate.value > 0):
        yield Finding("kubelet-pulls", "ok", "the kubelet hands over every pull at once")


def _unknown(check: str, what: str) -> Finding:
    return Finding(check, "skipped", f"{what} is unknown", "the finding `kubelet` says what couldn't be read")


def crio_suffix(survey: Survey) -> Iterator[Finding]:
    if not (
        survey.kubelet and survey.kubelet.knows("containerRuntimeEndpoint") and (runtime := survey.runtime)
    ):
        return
    if runtime.runtime_name != "cri-o" and not str(runtime.path).endswith(CRIO_SUFFIX):
        return
    used = survey.kubelet["containerRuntimeEndpoint"].value
    if used.endswith(CRIO_SUFFIX):
        yield Finding("crio-socket", "ok", f"the kubelet's endpoint ends in {CRIO_SUFFIX}")
    else:
        yield Finding(
            "crio-socket",
            "error",
            f"{used} doesn't end in {CRIO_SUFFIX}, so the kubelet takes its statistics from another source",
            f"run `criproxy install`; or listen at /run/criproxy/{CRIO_SUFFIX}, and point the kubelet there",
        )


def kubeadm(survey: Survey) -> Iterator[Finding]:
    kubelet = survey.kubelet
    if kubelet and not survey.is_proxy(kubelet["containerRuntimeEndpoint"].value):
        return  # the record is true to the kubelet, or there is a greater problem
    # A flag that isn't kubeadm's own, such as the one that `criproxy install` adds, outlasts an upgrade.
    is_pinned = (
        kubelet is not None
        and kubelet["containerRuntimeEndpoint"].flag is not None
        and not survey.is_proxy(survey.recorded.get(str(KUBEADM_FLAGS), ""))
    )
    for place, recorded in survey.recorded.items():
        if place == SOCKET_ANNOTATION:
            where, node = "the node's annotation", survey.setup.node_name or "NAME"
            cure = f"`kubectl annotate --overwrite node {node} {place}={survey.endpoint}`"
        else:
            where, cure = place, f"replace it there with {survey.endpoint}"
        if survey.is_proxy(recorded):
            yield Finding("kubeadm-socket", "ok", f"kubeadm has recorded the proxy in {where}")
        elif is_pinned:
            message = f"kubeadm has recorded {recorded} in {where}, but the kubelet's own flag overrides that"
            yield Finding("kubeadm-socket", "ok", message)
        else:
            message = f"kubeadm has recorded {recorded} in {where}, and an upgrade puts it back"
            yield Finding("kubeadm-socket", "warning", message, cure)
