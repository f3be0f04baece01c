{{/* A value as it was written: Helm reads every number as a float. */}}
{{- define "criproxy.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end }}

{{/* A mapping whose values are all text, on one line. */}}
{{- define "criproxy.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "criproxy.text" $value) }}{{ end }}
{{- toJson $texts }}
{{- end }}

{{/* Takes the chart's scope, a name and more labels. A node can have one criproxy, so the names are fixed. */}}
{{- define "criproxy.metadata" -}}
{{- $top := first . -}}
name: {{ index . 1 }}
namespace: {{ $top.Release.Namespace | quote }}
{{- $own := dict "app.kubernetes.io/name" "criproxy" "app.kubernetes.io/instance" $top.Release.Name }}
labels: {{ include "criproxy.texts" (merge $own (last . | default dict)) }}
{{- end }}
