{{- define "rackward.bundlesNats" -}}
{{- if not (or .Values.nats.url .Values.nats.keys.url) }}yes{{ end }}
{{- end }}

{{/* For each key of [nats] that names a file, the key of the Secret that holds it. */}}
{{- define "rackward.natsFiles" -}}
{{- if include "rackward.bundlesNats" . }}
tls_ca: ca.crt
{{- end }}
{{- range $value, $key := omit .Values.nats.keys "url" }}
{{- if $key }}
{{ snakecase $value }}: {{ quote $key }}
{{- end }}
{{- end }}
{{- end }}

{{- define "rackward.tokenSecret" -}}
{{ .Values.nats.bundled.tokenSecret | default (printf "%s-nats" (include "rackward.name" .)) | quote }}
{{- end }}

{{/* The bundled server's certificate. Only the server mounts its key. */}}
{{- define "rackward.tlsSecret" -}}
{{ .Values.nats.bundled.tlsSecret | default (printf "%s-nats-tls" (include "rackward.name" .)) }}
{{- end }}

{{- define "rackward.tokenVariable" -}}
- name: NATS_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ include "rackward.tokenSecret" . }}
      key: token
{{- end }}

{{- define "rackward.agentTokenVariable" -}}
- name: NATS_AGENT_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ include "rackward.tokenSecret" . }}
      key: agent-token
{{- end }}

{{- define "rackward.viewerTokenVariable" -}}
- name: NATS_VIEWER_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ include "rackward.tokenSecret" . }}
      key: viewer-token
{{- end }}

{{/* `--reuse-values` may leave the whole table out. */}}
{{- define "rackward.hasConsole" -}}
{{- if (.Values.console).enabled }}yes{{ end }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "rackward.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "rackward.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A container that runs one command with the config. It takes `root`, `name`, `args`, `nats`, `viewer` and `env`. */}}
{{- define "rackward.container" -}}
{{- $values := .root.Values -}}
name: {{ .name }}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args: {{ concat .args (list "--config" "/etc/rackward/rackward.toml") | toJson }}
{{ include "rackward.confined" . }}
resources: {{ .resources | default $values.resources | toJson }}
{{- if or .env (and .nats (or (include "rackward.bundlesNats" .root) $values.nats.keys.url)) }}
env:
{{- end }}
{{- with .env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- if and .viewer (include "rackward.bundlesNats" .root) }}
  {{- include "rackward.viewerTokenVariable" .root | nindent 2 }}
  - name: NATS_URL
    value: nats://viewer:$(NATS_VIEWER_TOKEN)@{{ include "rackward.name" .root }}-nats:4222
{{- else if and .nats (include "rackward.bundlesNats" .root) }}
  {{- include "rackward.tokenVariable" .root | nindent 2 }}
  - name: NATS_URL
    value: nats://rackward:$(NATS_TOKEN)@{{ include "rackward.name" .root }}-nats:4222
{{- else if and .nats $values.nats.keys.url }}
  - name: NATS_URL
    valueFrom:
      secretKeyRef: {name: {{ quote $values.nats.secret }}, key: {{ quote $values.nats.keys.url }}}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/rackward, readOnly: true}
  - {name: scratch, mountPath: /tmp}
  {{- if and .nats (include "rackward.natsFiles" .root) }}
  - {name: nats, mountPath: /etc/rackward-nats, readOnly: true}
  {{- end }}
{{- end }}

{{/* It takes `root`, `nats` and `early`. */}}
{{- define "rackward.volumes" -}}
volumes:
  - name: config
    configMap: {name: {{ include "rackward.name" .root }}-config}
  - name: scratch
    emptyDir: {sizeLimit: 64Mi}
  {{- if and .nats (include "rackward.natsFiles" .root) }}
  - name: nats
    secret:
      {{- if include "rackward.bundlesNats" .root }}
      secretName: {{ include "rackward.tlsSecret" .root | quote }}
      # A hook that runs before an upgrade has the last revision's config and server, which may have no TLS.
      optional: {{ .early | default false }}
      {{- else }}
      secretName: {{ quote .root.Values.nats.secret }}
      {{- end }}
      defaultMode: 0440
      items:
        {{- range $path, $key := include "rackward.natsFiles" .root | fromYaml }}
        - {key: {{ quote $key }}, path: {{ $path }}}
        {{- end }}
  {{- end }}
{{- end }}
