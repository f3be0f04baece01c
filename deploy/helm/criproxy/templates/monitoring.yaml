{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "criproxy.metadata" (list . "criproxy" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: criproxy}
  podMetricsEndpoints:
  - port: metrics
    relabelings:
    - {targetLabel: job, replacement: criproxy}
    - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "criproxy.metadata" (list . "criproxy" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "criproxy.metadata" (list . "criproxy-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  criproxy.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
