{{- $repository := required "set image.repository to where you pushed the image of `make image`" .Values.image.repository }}
{{- $verify := .Values.rollout.verify }}
{{- $verifySeconds := mul (trimAll "sm" $verify | atoi) (hasSuffix "m" $verify | ternary 60 1) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "criproxy.metadata" (list . "criproxy" nil) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: criproxy}
  # A kubelet that restarts calls each running pod Ready until its first probe. A rollout must not go on at that.
  minReadySeconds: 15
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.rollout.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: criproxy}
    spec:
      nodeSelector: {{ include "criproxy.texts" (merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict)) }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
      {{- range . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # It reaches the API server as the kubelet does, and systemd talks only to processes that it can see.
      hostNetwork: true
      hostPID: true
      # Time to finish an install, and then to remove it.
      terminationGracePeriodSeconds: {{ add $verifySeconds 180 }}
      containers:
      - name: criproxy
        image: {{ printf "%s:%s" $repository (include "criproxy.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - agent
        - --pod
        - {{ .Release.Namespace | quote }}
        - $(POD_NAME)
        - $(POD_UID)
        - --daemon-set=criproxy
        - --node-name=$(NODE_NAME)
        - --host-folder={{ .Values.hostFolder }}
        - --ready-port={{ .Values.readyPort }}
        - --spread={{ .Values.rollout.spread }}
        - --verify={{ $verify }}
        - --parallel-pulls={{ .Values.parallelPulls }}
        - --fail-closed={{ .Values.failClosed }}
        {{- with .Values.runtimeEndpoint }}
        - {{ printf "--runtime-endpoint=%s" (replace "$" "$$" .) | quote }}
        {{- end }}
        - --env=CRIPROXY_POLICY_CONFIGMAP={{ .Release.Namespace }}/criproxy
        {{- if .Values.podMonitor.enabled }}
        - --env=CRIPROXY_METRICS_ADDRESS=$(NODE_IP):{{ .Values.podMonitor.port }}
        {{- end }}
        {{- range $name, $value := .Values.env }}
        - {{ printf "--env=%s=%s" $name (include "criproxy.text" $value) | quote }}
        {{- end }}
        env:
        - {name: CRIPROXY_HOST_ROOT, value: /host}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        {{- if .Values.podMonitor.enabled }}
        ports:
        - {name: metrics, containerPort: {{ .Values.podMonitor.port }}}
        {{- end }}
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: {{ .Values.readyPort }}}
          periodSeconds: 5
          timeoutSeconds: 5
        resources: {{ toJson .Values.resources }}
        securityContext:
          runAsUser: 0
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [SYS_CHROOT]}
          seccompProfile: {type: RuntimeDefault}
          seLinuxOptions: {type: spc_t}
        volumeMounts:
        # Without propagation it would keep the volumes of other pods mounted after they have gone.
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
      - {name: host, hostPath: {path: /}}
