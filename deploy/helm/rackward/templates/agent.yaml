{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $nats := .Values.nats }}
{{- $secret := $agent.natsSecret }}
{{- if and $nats.secret (not $secret) }}
{{- fail "agent.enabled with nats.secret needs agent.natsSecret, for a NATS user that may only report health: Rackward's own must not be on every GPU node. See docs/install/agent.md." }}
{{- end }}
{{- if and $agent.natsSecret (not $nats.secret) }}
{{- fail "agent.natsSecret is for a server of your own, and has the keys of nats.secret: set nats.secret and nats.keys too." }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "rackward.name" . }}-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate: {maxUnavailable: 5%}
  template:
    metadata:
      labels:
        {{- include "rackward.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations:
        {{- /* Not of the whole config: a change of policy must not restart every agent. */}}
        checksum/nats: {{ list .Values.cluster $nats | toJson | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector: {{ toJson $agent.nodeSelector }}
      # Rackward's taints and all others: a failed node returns only once its agent has checked it.
      tolerations: [{operator: Exists}]
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "rackward.name" . }}-config}
        # A pod's own sysfs lacks the node's network interfaces, and RDMA devices if those are exclusive.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: state
          hostPath: {path: /var/lib/{{ include "rackward.globalName" . }}-agent, type: DirectoryOrCreate}
        {{- if include "rackward.natsFiles" . }}
        - name: nats
          secret:
            secretName: {{ $secret | default (include "rackward.tlsSecret" .) | quote }}
            defaultMode: 0400
            items:
              {{- range $path, $key := include "rackward.natsFiles" . | fromYaml }}
              - {key: {{ quote $key }}, path: {{ $path }}}
              {{- end }}
        {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --node=$(NODE_NAME)
            - --state-dir=/var/lib/rackward-agent
            - {{ printf "--interval=%v" $agent.interval | quote }}
            - --config=/etc/rackward/rackward.toml
            {{- range $agent.args }}
            - {{ quote . }}
            {{- end }}
          # Only a privileged container has /dev/kmsg.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          resources: {{ toJson $agent.resources }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # NVIDIA's runtime then adds nvidia-smi, and no GPU is taken from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if include "rackward.bundlesNats" . }}
            {{- include "rackward.agentTokenVariable" . | nindent 12 }}
            - name: NATS_URL
              value: nats://agent:$(NATS_AGENT_TOKEN)@{{ include "rackward.name" . }}-nats:4222
            {{- else if $nats.keys.url }}
            - name: NATS_URL
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: {{ quote $nats.keys.url }}}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/rackward, readOnly: true}
            - {name: sys, mountPath: /sys, readOnly: true}
            - {name: state, mountPath: /var/lib/rackward-agent}
            {{- if include "rackward.natsFiles" . }}
            - {name: nats, mountPath: /etc/rackward-nats, readOnly: true}
            {{- end }}
{{- end }}
