apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "criproxy.metadata" (list . "criproxy" nil) | nindent 2 }}
{{- $files := .Values.policies | default dict }}
{{- if kindIs "slice" $files }}{{ $files = dict "policies.yaml" $files }}{{ end }}
{{- $data := dict }}
{{- range $name, $content := $files }}
{{- $_ := set $data $name (kindIs "string" $content | ternary $content (toYaml $content)) }}
{{- end }}
data:
  {{- toYaml $data | nindent 2 }}
